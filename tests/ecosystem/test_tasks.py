"""Other tasks, through their own Auto classes."""

import pytest
import torch
import transformers
from transformers import AutoConfig, Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from tests import tiny

BERT = {**tiny.ARCHITECTURES["bert"][1], "num_labels": 3}
T5 = {"vocab_size": 257, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 2, "decoder_start_token_id": 0}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
LLAVA = {
    "text_config": {"model_type": "llama", **tiny.ARCHITECTURES["llama"][1]},
    "vision_config": {"model_type": "clip_vision_model", **VISION},
    "image_token_index": 0,
}


def image(seed):
    return torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(seed))


def with_image(row, seed):
    row = torch.cat([torch.zeros(4, dtype=torch.long), row])
    return {"input_ids": row, "pixel_values": image(seed), "labels": row}


TASKS = {
    "SequenceClassification": ("bert", BERT, lambda row, at: {"input_ids": row, "labels": row[0] % 3}),
    "TokenClassification": ("bert", BERT, lambda row, at: {"input_ids": row, "labels": row % 3}),
    "Seq2SeqLM": ("t5", T5, lambda row, at: {"input_ids": row, "labels": row[:5]}),
    "ImageClassification": (
        "vit",
        {**VISION, "num_labels": 3, "initializer_range": 0.2},
        lambda row, at: {"pixel_values": image(at), "labels": row[0] % 3},
    ),
    "ImageTextToText": ("llava", LLAVA, with_image),
}


def start(task, folder, **settings):
    """The Auto class, the float model, the one for QAT, and data."""
    kind, fields, example = TASKS[task]
    auto = getattr(transformers, f"AutoModelFor{task}")
    torch.manual_seed(0)
    original = auto.from_config(AutoConfig.for_model(kind, **fields)).eval()
    original.save_pretrained(folder / "float")
    model = auto.from_pretrained(folder / "float", quantization_config=QATConfig(**settings))
    return auto, original, model, [example(row, at) for at, row in enumerate(tiny.tokens(64))]


@torch.no_grad()
def logits(model, rows):
    return model.eval()(**transformers.default_data_collator(rows)).logits


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_calibrated_distilled_and_saved(task, tmp_path):
    auto, original, model, rows = start(task, tmp_path, bits=3)

    def error():
        expected, actual = (logits(each, rows).log_softmax(-1) for each in (original, model))
        return (expected.exp() * (expected - actual)).sum(-1).mean()

    rounded = error()
    arguments = tiny.arguments(tmp_path, max_steps=2, learning_rate=1e-5, per_device_train_batch_size=16)
    trainer = QATTrainer(model, arguments, train_dataset=rows)
    trainer.train()
    assert error() < 0.7 * rounded
    expected = error()
    torch.testing.assert_close(
        trainer.compute_loss(model, transformers.default_data_collator(rows)), expected, rtol=0.2, atol=0
    )
    trainer.save_model(tmp_path / "out")
    for loaded in auto.from_pretrained(tmp_path / "out"), load_packed(tmp_path / "out"):
        torch.testing.assert_close(logits(loaded, rows), logits(model, rows), atol=1e-4, rtol=0)


def test_only_the_language_part_is_quantized_unless_asked(tmp_path):
    manifest = start("ImageTextToText", tmp_path)[2].hf_quantizer.manifest
    assert len(manifest.schemes) == 14 and all("language_model" in name for name in manifest.schemes)
    assert "outside the language model" in manifest.left_in_float["model.multi_modal_projector.linear_1"]
    asked = start("ImageTextToText", tmp_path, overrides={"vision_tower.*.mlp": {"bits": 8}})[2]
    assert len(asked.hf_quantizer.manifest.schemes) == 14 + 4


def test_the_cache_of_an_inner_language_model_has_no_say_in_calibration(tmp_path):
    def calibrated(use_cache):
        *_, model, rows = start("ImageTextToText", tmp_path)
        model.config.text_config.use_cache = use_cache
        calibrate(model, [transformers.default_data_collator(rows[:8])])
        return model.state_dict()

    tiny.assert_same(calibrated(True), calibrated(False))


def test_a_fresh_head_stays_in_float_and_learns(source, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source("bert"), quantization_config=QATConfig(train_mode="lora")
    )
    reasons = model.hf_quantizer.manifest.left_in_float
    assert reasons["classifier"] == reasons["bert.pooler.dense"] == "task head"
    before = model.classifier.weight.clone()
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in tiny.tokens(8)]
    Trainer(model, tiny.arguments(tmp_path), train_dataset=rows, callbacks=[QuantizerPlugin(64)]).train()
    assert not torch.equal(model.classifier.weight, before)


def test_independent_labels_are_distilled_one_by_one(tmp_path):
    _, original, model, _ = start("SequenceClassification", tmp_path, bits=2)
    batch = {"input_ids": tiny.tokens(4), "labels": torch.ones(4, 3)}
    loss = QATTrainer(model, tiny.arguments(tmp_path)).compute_loss(model, batch)
    pair = (torch.distributions.Bernoulli(logits=each(**batch).logits) for each in (original, model))
    torch.testing.assert_close(loss, torch.distributions.kl_divergence(*pair).mean(), atol=1e-6, rtol=1e-3)
