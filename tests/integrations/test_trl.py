"""TRL's trainers, with nothing added but the config and the plugin."""

import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, QuantizerPlugin, load_packed
from hf_qat.calibration.batches import collect
from hf_qat.errors import QATError
from hf_qat.layers.trainable import trainable_layers
from tests import processes, tiny

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}A:{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}U:{{ m.content }}{% endif %}{% endfor %}"
)
SHORT = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "max_length": 64}
QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}


def plugin():
    return QuantizerPlugin(256, reconstruction_passes=0)


def sft(model, folder, callback=None, **changes):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    chats = [
        {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": text[:20]}]}
        for text in tiny.sentences(32)
    ]
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), **{**SHORT, **QUIET, **changes}),
        train_dataset=Dataset.from_list(chats),
        processing_class=tokenizer,
        callbacks=[callback or plugin()],
    )


def dpo(model, folder, options=None, **changes):
    pairs = [{"prompt": "Say: ", "chosen": text, "rejected": text[::-1]} for text in tiny.sentences(16)]
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(str(folder), **{**SHORT, **QUIET, **changes}),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tiny.tokenizer(),
        callbacks=[plugin()],
        **(options or {}),
    )


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"assistant_only_loss": True}),
        ("llama", {"packing": True}),
        ("mixtral", {"router_aux_loss_coef": 0.0}),
    ],
)
def test_sft_trains_the_model_that_is_saved(architecture, options, prepare, tmp_path):
    model = prepare(architecture, embedding_bits=4, bits=4)
    trainer = sft(model, tmp_path, **options)
    trainer.train()
    assert all(layer.calibrated and layer.scale_log_gain.any() for layer in trainable_layers(model).values())
    trainer.save_model(tmp_path / "out")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(model), atol=1e-4, rtol=0)

    # TRL's loss reads the head's weight without calling the head.
    batch = next(iter(trainer.get_train_dataloader()))
    expected = saved(**batch, use_cache=False).loss
    torch.testing.assert_close(trainer.compute_loss(model, dict(batch)), expected, atol=1e-4, rtol=0)


def test_a_packed_row_is_calibrated_in_whole_documents(prepare):
    row = {"input_ids": tiny.tokens(1, 3000), "position_ids": torch.arange(60).repeat(1, 50), "other": [1]}
    parts = collect(prepare(), [row], 10_000)
    assert [part.tokens for part in parts] == [1080, 1080, 840]
    assert all(part.inputs.keys() == {"input_ids", "position_ids", "use_cache"} for part in parts)


def test_dpo_is_held_to_the_float_model(source, tmp_path):
    trainer = dpo(source(), tmp_path, {"quantization_config": QATConfig()})
    trainer.train()
    torch.testing.assert_close(tiny.logits(trainer.ref_model), tiny.logits(tiny.build("llama")))
    trainer.save_model(tmp_path / "out")
    tiny.assert_same(tiny.weights(load_packed(tmp_path / "out")), tiny.weights(trainer.model))


def test_dpo_with_lora_is_held_to_the_calibrated_model(prepare, tmp_path):
    options = {"peft_config": peft.LoraConfig(target_modules="all-linear")}
    trainer = dpo(prepare(), tmp_path, options, gradient_accumulation_steps=2, max_steps=3)
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses(trainer)[-1] < 0.95 * math.log(2)


def test_dpo_refuses_a_reference_from_before_calibration(prepare, tmp_path):
    with pytest.raises(QATError, match="precompute_ref_log_probs"):
        dpo(prepare(), tmp_path, precompute_ref_log_probs=True).train()


def train_on_ranks(cases, folder):
    """One pair of processes for all runs, since each has to import TRL."""
    from transformers.distributed import DistributedConfig

    history = {}
    for case, name in cases.items():
        for kind, options in ("sharded", {"distributed_config": DistributedConfig(fsdp_size=2)}), ("ddp", {}):
            config = QATConfig(embedding_bits=4)
            model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config, **options)
            trainer = sft(model, folder / case / kind, max_grad_norm=0, ddp_find_unused_parameters=False)
            trainer.train()
            trainer.save_model()
            history[case, kind] = losses(trainer)
    return history


@pytest.mark.slow
def test_sft_under_fsdp2_equals_data_parallelism(source, tmp_path):
    # With so many experts, some get no token on one rank.
    mixture = source("qwen3_moe", num_experts=16, num_experts_per_tok=1, num_hidden_layers=1)
    # A tied table must divide evenly among the ranks.
    cases = {"dense": source(num_hidden_layers=1, vocab_size=258), "mixture": mixture}
    history = processes.run(2, train_on_ranks, cases, tmp_path)[0]
    for case in cases:
        assert history[case, "sharded"] == pytest.approx(history[case, "ddp"], abs=1e-3)
        assert tiny.kl(load_packed(tmp_path / case / "sharded"), load_packed(tmp_path / case / "ddp")) < 1e-3
