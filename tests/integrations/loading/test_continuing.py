"""Training a saved model again from Python: its scheme, its codes and its teacher."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, load_packed
from hf_qat.errors import QATError
from tests import tiny

WIDE = {"hidden_size": 128, "num_hidden_layers": 1}
"""So that "auto" takes groups of 128."""


def reopened(folder, **settings):
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = QATConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, config=config)


def saved(source, folder, **settings):
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=QATConfig(**settings))
    model.save_pretrained(folder)
    return model


def grids(model):
    schemes = model.hf_quantizer.manifest.schemes.values()
    return {(each.grid.bits, each.grid.group_size, each.activations) for each in schemes}


def teacher_logits(model, folder, **options):
    return tiny.logits(QATTrainer(model, tiny.arguments(folder), **options)._teacher.model)


def fine_tune(model, folder, **changes):
    plugin = QuantizerPlugin(calibration_tokens=256, reconstruction_passes=0)
    Trainer(
        model, tiny.arguments(folder, **changes), train_dataset=tiny.dataset(), callbacks=[plugin]
    ).train()


def own_loop(model, folder):
    tiny.disturb(model)


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({"group_size": 32, "embedding_bits": 8}, {}),
        ({"bits": 3, "symmetric": False, "overrides": {"down_proj": {"bits": 8}}}, {"train_mode": "scales"}),
        ({"bits": 8, "activations": "int8", "modules_to_not_convert": ["q_proj"]}, {}),
        ({"target": "gguf"}, {}),
        ({"target": "gguf", "grid": "int"}, {}),
        ({"embedding_bits": 8}, {"target": "gguf"}),
    ],
)
def test_the_scheme_and_the_codes_are_kept(settings, asked, source, tmp_path):
    model = saved(source(**WIDE), tmp_path / "first", **settings)
    reopened(tmp_path / "first", **asked).save_pretrained(tmp_path / "second")
    reopened(tmp_path / "second").save_pretrained(tmp_path / "third")
    third = load_packed(tmp_path / "third")
    assert third.hf_quantizer.manifest.schemes == model.hf_quantizer.manifest.schemes
    tiny.assert_same(tiny.weights(third), tiny.weights(model))


@pytest.mark.parametrize(
    ("settings", "asked", "expected"),
    [
        ({"group_size": 32, "embedding_bits": 8}, {"bits": 3}, {(3, 32, None), (8, 32, None)}),
        ({"target": "gguf"}, {"bits": 3}, {(3, 32, None), (8, 32, None)}),
        ({"bits": 3, "embedding_bits": 8}, {"bits": 4, "embedding_bits": None}, {(4, 128, None)}),
        ({"group_size": 32}, {"group_size": "auto"}, {(4, 128, None)}),
        ({"bits": 8, "group_size": -1, "activations": "int8"}, {"bits": 4}, {(4, 128, None)}),
    ],
)
def test_only_what_is_asked_for_changes(settings, asked, expected, source, tmp_path):
    saved(source(**WIDE), tmp_path, **settings)
    assert grids(reopened(tmp_path, **asked)) == expected


def test_patterns_for_a_head_that_another_class_lacks_are_let_go(source, tmp_path):
    model = saved(source(), tmp_path, modules_to_not_convert=["lm_head", "q_proj"])
    config = AutoConfig.from_pretrained(tmp_path)
    config.quantization_config = QATConfig()
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path, config=config)
    tiny.assert_same(tiny.weights(classifier.model), tiny.weights(model.model))


def test_a_field_that_is_set_afterwards_counts(source, tmp_path):
    saved(source(), tmp_path, group_size=32)
    config = AutoConfig.from_pretrained(tmp_path)
    config.quantization_config = QATConfig()
    config.quantization_config.bits = 2
    assert grids(AutoModelForCausalLM.from_pretrained(tmp_path, config=config)) == {(2, 32, None)}


@pytest.mark.parametrize("train", [fine_tune, own_loop])
def test_a_fine_tuned_model_teaches_its_descendants(train, prepare, tmp_path):
    model = prepare()
    train(model, tmp_path)
    for parent, bits in ("tuned", 3), ("requantized", 2):
        model.save_pretrained(tmp_path / parent)
        expected, model = tiny.logits(model), reopened(tmp_path / parent, bits=bits)
        torch.testing.assert_close(teacher_logits(model, tmp_path), expected, atol=1e-4, rtol=0)


def test_a_distilled_model_follows_its_ancestor_while_that_is_there(source, tmp_path):
    ancestor = shutil.copytree(source(), tmp_path / "ancestor")
    (ancestor / "config.json").write_text(
        (ancestor / "config.json").read_text() + "\n"
    )  # unlike its original
    model = AutoModelForCausalLM.from_pretrained(ancestor, quantization_config=QATConfig(bits=8))
    plugin = QuantizerPlugin(calibration_tokens=0)
    QATTrainer(model, tiny.arguments(tmp_path), train_dataset=tiny.dataset(), callbacks=[plugin]).train()
    model.save_pretrained(tmp_path / "int8")
    tiny.assert_same(
        teacher_logits(reopened(tmp_path / "int8", bits=4), tmp_path), tiny.logits(tiny.build("llama"))
    )
    shutil.rmtree(ancestor)
    actual = teacher_logits(reopened(tmp_path / "int8", bits=4), tmp_path)
    torch.testing.assert_close(actual, tiny.logits(model), atol=1e-5, rtol=0)


def test_distilling_does_not_undo_a_fine_tune_in_memory_or_in_a_checkpoint(prepare, tmp_path):
    model = prepare()
    fine_tune(model, tmp_path, save_strategy="steps", save_steps=4)
    with pytest.raises(QATError, match="fine-tuned since it was loaded"):
        teacher_logits(model, tmp_path)
    checkpoint = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(teacher_logits(checkpoint, tmp_path), tiny.logits(model), atol=1e-4, rtol=0)
    # A mixed loss that goes on is held to the same teacher as before.
    tiny.assert_same(
        teacher_logits(checkpoint, tmp_path, distill_weight=0.5), tiny.logits(tiny.build("llama"))
    )
