"""The integer grid's signed scales: who gets them, what they gain, and that saved models keep their kind."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_qat import QATConfig
from hf_qat.errors import QATError
from hf_qat.grids.integer import MAX_SCALE, MIN_SCALE, IntegerGrid
from hf_qat.layers.trainable import trainable_layers
from hf_qat.serialization.folder import read_manifest
from tests import tiny
from tests.tiny import assert_same


def has_negative_scales(model):
    return any((layer.quantized().params.scale < 0).any() for layer in trainable_layers(model).values())


def reopened(folder, **settings):
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = QATConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, config=config)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_signs_lower_the_error_of_the_search(bits):
    weight = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))

    def error(grid):
        values, scales = grid.scales(grid.fit(weight, torch.ones(64))).by_group(weight)
        return (scales.nearest_weight(values) - values).square().sum()

    assert error(IntegerGrid(bits, 32, signed_scales=True)) < 0.95 * error(IntegerGrid(bits, 32))


def test_signed_scales_are_exact_in_both_16_bit_formats():
    sizes = torch.cat([torch.logspace(-12, 9, 500), torch.zeros(1)])
    scales = IntegerGrid(4, 32, signed_scales=True).specs["scale"].round(torch.cat([sizes, -sizes]))
    assert (scales.abs().min(), scales.min(), scales.max()) == (MIN_SCALE, -MAX_SCALE, MAX_SCALE)
    assert_same(scales.half().bfloat16().float(), scales)


@pytest.mark.parametrize(
    ("settings", "is_signed", "version"),
    [
        ({}, False, 1),
        ({"bits": 5}, False, 3),
        ({"signed_scales": True}, True, 3),
        ({"target": "gguf"}, True, 3),
        ({"target": "gguf", "signed_scales": False}, False, 1),
        ({"target": ["gguf", "vllm"]}, False, 1),
    ],
)
def test_a_saved_model_keeps_the_kind_that_it_got(settings, is_signed, version, prepare, tmp_path):
    model = prepare(grid="int", group_size=32, **settings)
    assert has_negative_scales(model) == is_signed
    model.save_pretrained(tmp_path)
    assert read_manifest(tmp_path).version == version
    for asked in {}, {"target": "gguf"}:
        assert_same(tiny.weights(reopened(tmp_path, **asked).model.layers), tiny.weights(model.model.layers))
    assert has_negative_scales(reopened(tmp_path, signed_scales=not is_signed)) != is_signed


def test_positive_scales_resume_as_signed_ones_but_not_the_reverse(prepare):
    positive, signed = tiny.disturb(prepare()), prepare(signed_scales=True)
    signed.load_state_dict(positive.state_dict())
    assert_same(tiny.weights(signed), tiny.weights(positive))
    with pytest.raises(QATError, match="bits=4 and signed_scales=True"):
        positive.load_state_dict(signed.state_dict())
