"""A sample of the sweep: one architecture for each kind of trouble."""

import pytest

from benchmarks.architectures.trial import EXACT, REFUSED, every_name, try_architecture

SAMPLE = {
    "falcon": "a Linear with its own forward pass",
    "mamba": "bare matrices, and initialisers that reach for weights",
    "llama4_text": "experts that get every token",
    "zamba": "blocks that share layers",
    "deepseek_v4": "grouped layers, and layers that run without gradients",
    "xlm": "lists that are no stack of blocks",
    "roc_bert": "outputs that are changed in place",
    "olmo_hybrid": "float tensors that are joined on loading",
    "hrm_text": "quantized layers that are cut from one tensor",
    "qianfan_ocr+vision": "a tower whose float layers are cut from one tensor",
}


@pytest.mark.parametrize("model_type", SAMPLE)
@pytest.mark.slow("deepseek_v4")
def test_an_architecture_round_trips(model_type, tmp_path):
    if model_type not in every_name():
        pytest.skip("not in this version of transformers")
    result = try_architecture(model_type, tmp_path)
    assert result.outcome == EXACT, result.detail


def test_a_model_of_bare_matrices_is_refused_with_the_way_round(tmp_path):
    result = try_architecture("xlnet", tmp_path)
    assert result.outcome == REFUSED and "modules_to_not_convert=['rel_attn']" in result.detail
