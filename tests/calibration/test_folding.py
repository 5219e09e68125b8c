import pytest
import torch

from hf_qat import calibrate
from hf_qat.calibration import calibrate as steps
from hf_qat.layers.base import oriented
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import trainable_layers
from tests import tiny

FOLDED = {
    "llama": {"input_layernorm", "post_attention_layernorm", "v_proj", "up_proj"},
    "llama-untied": {"input_layernorm", "post_attention_layernorm", "v_proj", "up_proj"},
    "gemma2": {"input_layernorm", "pre_feedforward_layernorm", "v_proj", "up_proj"},
    "gpt2": {"ln_1", "ln_2", "c_attn"},
    "opt": {"self_attn_layer_norm", "final_layer_norm", "v_proj", "fc1"},
    "bert": {"value"},  # its norms feed the residual stream too, and GELU lets no factor through
}


@pytest.mark.parametrize("architecture", FOLDED)
def test_every_exact_fold_is_found_and_leaves_the_function_alone(architecture, prepare, monkeypatch):
    monkeypatch.setattr(steps, "round_block", lambda *_: None)
    monkeypatch.setattr(steps, "round_loose", lambda *_: None)
    model, original = prepare(architecture), tiny.build(architecture)
    calibrate(model, tiny.batches(), reconstruction_passes=0)
    layers = trainable_layers(model)
    with unquantized(layers.values()):
        torch.testing.assert_close(tiny.logits(model), tiny.logits(original), atol=1e-4, rtol=0)

    sources = set()
    for key, before in original.state_dict().items():
        name, _, leaf = key.rpartition(".")
        if leaf == "weight":
            ratios = model.state_dict()[key] / before
            by_output = oriented(original.get_submodule(name), ratios)[:, 0] if ratios.ndim == 2 else ratios
            if by_output.std() > 1e-4:  # its outputs were scaled, each by its own factor
                sources.add(name.rpartition(".")[2])
    assert sources == FOLDED[architecture]
