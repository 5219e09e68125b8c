import logging

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_qat import QATConfig
from hf_qat.errors import QATError
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import expected_bytes
from hf_qat.layers.trainable import trainable_layers
from hf_qat.serialization.folder import weight_bytes
from tests import tiny


@pytest.mark.parametrize(
    ("width", "bits", "group_size"), [(576, 4, 64), (256, 4, 128), (96, 4, 32), (256, 8, -1)]
)
def test_auto_takes_the_largest_group_that_divides_every_width(width, bits, group_size):
    plan = make_plan(tiny.build("llama", hidden_size=width), QATConfig(bits=bits))
    assert {scheme.grid.group_size for scheme in plan.schemes.values()} == {group_size}


def test_a_group_that_does_not_fit_is_refused_at_load(source):
    with pytest.raises(
        QATError, match=r"576 inputs of model\.layers\.0\.self_attn\.q_proj: use 16, 32, 64, -1"
    ):
        AutoModelForCausalLM.from_pretrained(
            source(hidden_size=576), quantization_config=QATConfig(group_size=128)
        )


def test_named_skips_add_to_the_defaults(prepare):
    names = trainable_layers(prepare("llama-untied", modules_to_not_convert=["mlp", "layers.*.q_proj"]))
    assert {name.rpartition(".")[2] for name in names} == {"k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_not_convert": ["x"]},
        {"modules_to_not_convert": ["proj"]},
        {"overrides": {"x": {"bits": 8}}},
        {"overrides": {"lm_head": {"bits": 8}}},
    ],
)
def test_a_pattern_without_effect_is_an_error(settings, prepare):
    with pytest.raises(QATError, match="matches"):
        prepare(**settings)


def test_a_new_task_head_stays_in_float(source):
    model = AutoModelForSequenceClassification.from_pretrained(
        source("bert"), quantization_config=QATConfig()
    )
    assert model.hf_quantizer.manifest.left_in_float["classifier"] == "task head"


def test_loading_says_what_it_did(prepare, caplog):
    with caplog.at_level(logging.INFO, "hf_qat"):
        prepare()
    assert "Quantized (INT4, groups of 64, symmetric): model.layers.*.self_attn.q_proj (2)" in caplog.text
    assert "embedding_bits is not set): model.embed_tokens, lm_head" in caplog.text
    assert "Saved weights will take 0.1 MB" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("settings", [{}, {"bits": 3, "symmetric": False, "embedding_bits": 8}])
def test_the_expected_size_is_the_size_of_the_tensors(architecture, settings, prepare, tmp_path):
    model = prepare(architecture, torch.bfloat16, **settings)
    model.save_pretrained(tmp_path)
    original = tiny.build(architecture)
    header = 8 + int.from_bytes((tmp_path / "model.safetensors").read_bytes()[:8], "little")
    expected = expected_bytes(original, make_plan(original, QATConfig(**settings)), torch.bfloat16)
    assert 0 <= weight_bytes(tmp_path) - header - expected <= 16 * len(trainable_layers(model))


@pytest.mark.parametrize("grid", ["int", "iq4_nl", "nvfp4"])
def test_the_expected_size_holds_for_experts_in_fp32(grid, prepare, tmp_path):
    model, original = prepare("mixtral", torch.float32, grid=grid), tiny.build("mixtral")
    model.save_pretrained(tmp_path)
    header = 8 + int.from_bytes((tmp_path / "model.safetensors").read_bytes()[:8], "little")
    expected = expected_bytes(original, make_plan(original, QATConfig(grid=grid)), torch.float32)
    assert 0 <= weight_bytes(tmp_path) - header - expected <= 16 * len(trainable_layers(model))


@pytest.mark.parametrize(("grid", "warns"), [("nvfp4", True), ("iq4_nl", False)])
def test_training_only_scales_that_cannot_learn_is_warned_of(grid, warns, prepare, caplog):
    prepare(grid=grid, train_mode="scales")
    assert ("only norms and biases train" in caplog.text) == warns
