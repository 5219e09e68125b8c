"""Trainer's options for one device."""

import pytest
import torch
from transformers import Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, load_packed
from hf_qat.kernels import compiling, fake_quant
from hf_qat.layers.head import Head
from hf_qat.layers.trainable import trainable_layers
from hf_qat.training.arguments import CHECKPOINTING
from tests import tiny
from tests.tiny import assert_same

OPTIONS = [
    {"gradient_accumulation_steps": 2},
    {CHECKPOINTING: True},
    {"bf16": True},
    {"fp16": True},
    {"tf32": True},
    {"optim": "adamw_torch_fused"},
    {"optim": "adafactor"},
    {"optim": "adamw_torch_8bit"},
    {"dataloader_num_workers": 1},
    {"dataloader_pin_memory": True},
]


def distil(model, folder, **changes):
    arguments = tiny.arguments(folder, **{"max_steps": 12, "per_device_train_batch_size": 8, **changes})
    trainer = QATTrainer(model, arguments, train_dataset=tiny.dataset(96), callbacks=[QuantizerPlugin(0)])
    trainer.train()
    return trainer


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option_trains_and_saves_exactly(options, prepare, tmp_path, device):
    if device.type == "cpu" and options.keys() & {"tf32", "dataloader_pin_memory"}:
        pytest.skip("only a GPU has it")
    original, model = tiny.build("llama"), prepare(bits=2)
    before = tiny.kl(original, model)
    with torch.compiler.set_stance("force_eager"):  # 8-bit Adam would compile for most of a minute
        distil(model, tmp_path, use_cpu=device.type == "cpu", **options).save_model()
    assert tiny.kl(original, model) < 0.9 * before
    assert all(layer.scale_log_gain.any() for layer in trainable_layers(model).values())
    assert_same(tiny.weights(load_packed(tmp_path, device_map=device)), tiny.weights(model))


def test_micro_batches_share_one_quantization(prepare, tmp_path, monkeypatch):
    calls, run = [], fake_quant._run
    monkeypatch.setattr(compiling, "SMALLEST_FUSED", 0)
    monkeypatch.setattr(compiling, "_compiled", lambda kernel: kernel)
    monkeypatch.setattr(
        fake_quant,
        "_run",
        lambda kernel, *args, **kwargs: calls.append(kernel) or run(kernel, *args, **kwargs),
    )
    model = prepare()
    arguments = tiny.arguments(tmp_path, max_steps=2, gradient_accumulation_steps=2)
    Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(0)]).train()
    assert calls.count(fake_quant._forward) == 2 * len(trainable_layers(model))
    assert all(layer.held is None for layer in trainable_layers(model).values())


@pytest.mark.slow
def test_a_compiled_model_trains_as_a_plain_one_in_one_graph(prepare, tmp_path):
    def run(**changes):
        overrides = {"q_proj": {"bits": 8}, "down_proj": {"group_size": 16, "symmetric": False}}
        model = prepare(dtype=torch.bfloat16, overrides=overrides, embedding_bits=4)
        distil(model, tmp_path, max_steps=4, optim="sgd", **changes)
        return model.state_dict()

    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = run(torch_compile=True, torch_compile_backend="aot_eager")
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 1
    torch.testing.assert_close(compiled, run(), atol=1e-5, rtol=0)


def test_a_batch_that_is_too_large_is_tried_again_smaller(prepare, tmp_path):
    model, sizes = prepare(), []

    def limit(module, args):
        if module.training:
            sizes.append(len(args[0]))
            if sizes[-1] > 5:
                raise RuntimeError("CUDA out of memory.")

    model.model.layers[1].register_forward_pre_hook(limit)
    trainer = distil(model, tmp_path, max_steps=2, gradient_accumulation_steps=2, auto_find_batch_size=True)
    assert trainer.state.global_step == 2 and 8 in sizes and sizes[-1] <= 5


def test_long_rows_and_a_large_vocabulary_never_make_full_logits(source, tmp_path, monkeypatch):
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
    folder = source(vocab_size=150_000, max_position_embeddings=8192, **narrow)
    model = tiny.auto_class("llama").from_pretrained(folder, quantization_config=QATConfig())
    trainer = QATTrainer(model, tiny.arguments(tmp_path))
    sizes, logits = [], Head.narrow_logits
    monkeypatch.setattr(
        Head, "narrow_logits", lambda head, rows: sizes.append(len(rows)) or logits(head, rows)
    )
    for each in (model, trainer._teacher.model):
        each.lm_head.register_forward_hook(lambda module, args, output: sizes.append(output.shape[1]))
    # Masked positions save the test time; an unchunked head would still make logits for all of them.
    rows = tiny.tokens(1, 8192)
    trainer.compute_loss(
        model, {"input_ids": rows, "labels": rows.where(torch.arange(8192) % 16 == 0, -100)}
    ).backward()
    assert 0 < max(sizes) <= 64
