import pytest
import torch

from hf_qat import calibrate
from hf_qat.calibration import channel_scaling
from hf_qat.calibration.channel_scaling import scale_channels
from hf_qat.layers.base import oriented
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import trainable_layers
from tests import tiny

SOURCES = {
    "llama": {"input_layernorm", "post_attention_layernorm", "v_proj", "up_proj"},
    "llama-untied": {"input_layernorm", "post_attention_layernorm", "v_proj", "up_proj"},
    "gemma2": {"input_layernorm", "pre_feedforward_layernorm", "v_proj", "up_proj"},
    "gpt2": {"ln_1", "ln_2", "c_attn"},
    "opt": {"self_attn_layer_norm", "final_layer_norm", "v_proj", "fc1"},
    "bert": {"value"},  # its norms feed the residual stream too, and GELU lets no factor through
}


@pytest.mark.parametrize("bits", [4, 2])
@pytest.mark.parametrize("architecture", SOURCES)
def test_every_exact_source_is_found_and_the_function_is_left_alone(architecture, bits, prepare):
    outside_blocks = {"opt": ["project_in", "project_out"], "bert": ["cls"]}.get(architecture)
    model = prepare(architecture, bits=bits, modules_to_not_convert=outside_blocks)
    original = tiny.build(architecture)
    calibrate(model, tiny.batches(), steps=[scale_channels])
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
    assert sources == SOURCES[architecture]


def test_at_2_bits_hidden_states_of_one_sign_do_not_shift_all_outputs_one_way(prepare, monkeypatch):
    @torch.no_grad()
    def mean_output(model):
        states = torch.ones(64)
        return sum(
            block.mlp.gate_proj(block.post_attention_layernorm(states)).mean() for block in model.model.layers
        )

    def shift():
        model = prepare(bits=2)
        calibrate(model, tiny.batches())
        return abs(mean_output(model) - mean_output(tiny.build("llama")))

    with_signs = shift()
    monkeypatch.setattr(channel_scaling, "_COSTLY_SIZE", {})
    assert with_signs < 0.4 * shift()


def test_the_channels_with_large_positive_weights_are_the_negated_ones(prepare):
    model = prepare(bits=3)
    block = model.model.layers[0]
    for layer in (block.mlp.gate_proj, block.mlp.up_proj):
        layer.matrix[::4, :4], layer.matrix[1::4, 4:8] = 0.6, -0.6
    calibrate(model, tiny.batches(), reconstruction_passes=0)
    assert block.post_attention_layernorm.weight[:8].sign().tolist() == [-1] * 4 + [1] * 4


@pytest.mark.parametrize(("architecture", "kind"), [("mixtral", "experts"), ("bert", "intermediate")])
def test_where_no_channel_can_be_negated_the_errors_cancel(architecture, kind, prepare, monkeypatch):
    def mean_error():
        model = prepare(architecture, bits=2)
        layers = [layer for name, layer in trainable_layers(model).items() if kind in name]
        before = torch.cat([layer.matrix.flatten() for layer in layers])
        calibrate(model, tiny.batches(2))
        return (torch.cat([layer.quantized_matrix().flatten() for layer in layers]) - before).mean().abs()

    cancelled = mean_error()
    monkeypatch.setattr(channel_scaling, "_COST_OF_A_SHARED_ERROR", 0)
    assert cancelled < 0.4 * mean_error()
