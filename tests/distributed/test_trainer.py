"""A stock Trainer and its subclasses, on two processes."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback
from transformers.distributed import DistributedConfig

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.layers.shards import whole
from tests import processes, tiny
from tests.twin.observing import Once, trained

EVEN = {"vocab_size": tiny.VOCABULARY + 1}
UNEVEN = [
    {"input_ids": ids, "labels": ids.where(torch.arange(16) < length, -100)}
    for ids, length in zip(tiny.tokens(2, 16), (16, 4), strict=True)
]


def load(source, sharded, **settings):
    options = {"distributed_config": DistributedConfig(fsdp_size=2)} if sharded else {}
    return AutoModelForCausalLM.from_pretrained(source, quantization_config=QATConfig(**settings), **options)


def first_gradients(source, folder, layout, distils, settings):
    world = 1 if layout == "one" else 2
    arguments = tiny.arguments(folder, max_steps=1, per_device_train_batch_size=8 // world, max_grad_norm=0)
    model, gradients = load(source, layout == "fsdp", **settings), {}
    model.save_pretrained(folder / layout)

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **context):
            gradients.update(
                {n: whole(p.grad).clone() for n, p in model.named_parameters() if p.requires_grad}
            )

    kind = QATTrainer if distils else Trainer
    trainer = kind(model, arguments, train_dataset=tiny.dataset(8), callbacks=[QuantizerPlugin(0), Watch()])
    trainer.train()
    assert arguments.world_size == world
    assert isinstance(trainer.model_wrapped, DistributedDataParallel) == (layout == "ddp")
    assert isinstance(model, FSDPModule) == (layout == "fsdp")
    if layout == "fsdp":
        for state in trainer.optimizer.state.values():
            assert state["exp_avg"].to_local().numel() <= 0.51 * state["exp_avg"].numel()
    return gradients


@pytest.mark.parametrize(
    ("architecture", "distils", "settings"),
    [("llama", False, {"embedding_bits": 4}), ("llama-untied", True, {"symmetric": False})],
)
def test_gradients_and_files_are_those_of_one_process(architecture, distils, settings, source, tmp_path):
    expected = first_gradients(source(architecture, **EVEN), tmp_path, "one", distils, settings)
    assert any("scale_log_gain" in name for name in expected)
    for layout in ("ddp", "fsdp"):
        for found in processes.run(
            2, first_gradients, source(architecture, **EVEN), tmp_path, layout, distils, settings
        ):
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        tiny.assert_same(*(load_file(tmp_path / each / "model.safetensors") for each in (layout, "one")))
        assert json.loads((tmp_path / layout / "config.json").read_text())["architectures"] == [
            "LlamaForCausalLM"
        ]


def gradients_on_uneven_labels(source, folder, averages):
    """Rank 0 has a sequence with 15 labels, and rank 1 a sequence with 3."""
    options = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "max_grad_norm": 0}
    arguments = tiny.arguments(folder, max_steps=1, average_tokens_across_devices=averages, **options)
    model, found = load(source, False), []
    gain = model.model.layers[0].mlp.up_proj.scale_log_gain

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **context):
            found.append(gain.grad.clone())

    QATTrainer(model, arguments, train_dataset=UNEVEN, callbacks=[QuantizerPlugin(0), Watch()]).train()
    return found[0]


def gradients_with_and_without_averaging(source, folder):
    return [gradients_on_uneven_labels(source, folder, averages) for averages in (True, False)]


def test_tokens_or_else_ranks_count_alike_as_the_arguments_say(source, tmp_path):
    model, teacher, means = load(source(**EVEN), False), tiny.build("llama", **EVEN), []
    for example in UNEVEN:
        ids = example["input_ids"][example["labels"] != -100][:-1].unsqueeze(0)
        ours, theirs = (each(ids).logits[0].log_softmax(-1) for each in (model, teacher))
        kl = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        means += torch.autograd.grad(kl, model.model.layers[0].mlp.up_proj.scale_log_gain)
    expected = [(15 * means[0] + 3 * means[1]) / 18, (means[0] + means[1]) / 2]
    assert not torch.allclose(*expected, atol=1e-5)
    for found in processes.run(2, gradients_with_and_without_averaging, source(**EVEN), tmp_path):
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)


def train(source, folder, sharded):
    arguments = tiny.arguments(
        folder, learning_rate=1e-5, save_strategy="steps", save_steps=4, save_only_model=True
    )
    model = load(source, sharded, embedding_bits=4, activations="int8-static", bits=4)
    trainer = QATTrainer(model, arguments, train_dataset=tiny.dataset(64, 32))
    trainer.train()
    trainer.save_model(folder / "out")
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}, tiny.logits(model)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_ranks_calibrate_train_and_save_one_model(sharded, source, tmp_path):
    (state, logits), other = processes.run(2, train, source(**EVEN), tmp_path, sharded)
    tiny.assert_same(state, other[0])
    for name in ("out", "checkpoint-4"):
        torch.testing.assert_close(tiny.logits(load_packed(tmp_path / name)), logits, atol=0.02, rtol=0)
    original, rounded = tiny.build("llama", **EVEN), load(source(**EVEN), False, embedding_bits=4)
    assert tiny.kl(original, load_packed(tmp_path / "out")) < 0.8 * tiny.kl(original, rounded)


def calibrate_unevenly(source, sharded):
    torch.distributed.init_process_group("gloo")
    model, rank = load(source, sharded), torch.distributed.get_rank()
    with pytest.raises(QATError, match="on every rank"):
        calibrate(model, tiny.batches(rank))
    calibrate(model, tiny.batches(8)[:7] if rank else [tiny.tokens(3, 9)])
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}, tiny.kl(
        tiny.build("llama", **EVEN), model
    )


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_ranks_with_unequal_data_share_it_and_agree(sharded, source):
    (first, kl), (second, _) = processes.run(2, calibrate_unevenly, source(**EVEN), sharded)
    tiny.assert_same(first, second)
    alone = load(source(**EVEN), False)
    calibrate(alone, tiny.batches(7))
    assert kl < 1.15 * tiny.kl(tiny.build("llama", **EVEN), alone)


def load_unevenly(source):
    torch.distributed.init_process_group("gloo")
    with pytest.raises(QATError, match="do not divide"):
        load(source, True)


def test_a_tied_table_that_would_be_sharded_unevenly_is_refused(source):
    processes.run(2, load_unevenly, source())


def test_deepspeed_is_refused_with_the_setting_to_use(prepare, tmp_path, monkeypatch):
    trainer = QATTrainer(prepare(), tiny.arguments(tmp_path), train_dataset=tiny.dataset())
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(QATError, match="distributed_type: FSDP"):
        trainer.train()


def train_on_a_generator(name, folder):
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=QATConfig())
    arguments = tiny.arguments(folder, max_steps=3, per_device_train_batch_size=2)
    plugin = QuantizerPlugin(128, reconstruction_passes=0)
    trainer = Trainer(model, arguments, train_dataset=Once(tiny.dataset(12)), callbacks=[plugin])
    return torch.stack(trained(trainer)["tokens"]).tolist()


def test_ranks_get_every_row_of_a_generator_that_calibration_has_read(source, tmp_path):
    seen = processes.run(2, train_on_a_generator, source(num_hidden_layers=1), tmp_path)
    by_step = torch.tensor(seen).transpose(0, 1)
    tiny.assert_same(by_step.flatten(0, 2), tiny.tokens(12, seed=1))


def late_start(folder, output):
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig())
    arguments = tiny.arguments(output, max_steps=20, ddp_backend="gloo", ddp_find_unused_parameters=False)
    trainer = Trainer(model, arguments, train_dataset=tiny.dataset(128), callbacks=[QuantizerPlugin(1024)])
    trainer.train()
    trainer.save_model(output)
    return tiny.logits(model), bool(model.model.layers[0].mlp.up_proj.scale_log_gain.any())


def test_ranks_agree_after_a_late_start(source, tmp_path):
    (first, has_distilled), (second, _) = processes.run(2, late_start, source(), str(tmp_path))
    tiny.assert_same(first, second)
    assert has_distilled
    torch.testing.assert_close(
        tiny.logits(load_packed(tmp_path, dtype=torch.float32)), first, rtol=0, atol=1e-4
    )
