import statistics
from itertools import pairwise

import pytest
import torch

from hf_qat.calibration.batches import collect
from hf_qat.calibration.outside_blocks import quantize_outside_blocks
from hf_qat.calibration.sensitivity import kl_of_rounded_inputs, kl_of_schemes, rounding_cost
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import trainable_layers
from tests import tiny


def test_the_estimate_for_a_scheme_follows_the_kl_that_gptq_really_adds(prepare):
    model, original = prepare(), tiny.build("llama")
    layers = trainable_layers(model).values()
    batches = collect(model, tiny.batches(16), 10_000)
    candidates = {layer: [*map(Scheme, layer.grid.by_width().values())] for layer in layers}
    ratios = []
    for layer, estimates in kl_of_schemes(model, candidates, batches).items():
        with torch.no_grad(), unquantized(layers):
            before = layer.matrix.clone()
            quantize_outside_blocks(model, [layer], batches, None)
            layer.stand_in = layer.quantized().dequantize()
            actual = tiny.kl(original, model)
            layer.matrix.copy_(before)
        ratios.append(estimates[layer.scheme] / actual)
        assert all(coarse > fine for coarse, fine in pairwise(estimates.values()))
    # It takes tokens to be independent, so it underrates a v_proj whose errors add up under attention.
    middle = statistics.median(ratios)
    assert len(ratios) == 14 and sum(not middle / 1.5 < ratio < middle * 1.5 for ratio in ratios) <= 1
    assert 1 / 1.5 < middle < 1.5


def test_one_huge_weight_on_a_loud_input_does_not_inflate_the_estimate(prepare):
    layer = prepare().model.layers[0].mlp.up_proj
    weight = layer.matrix
    variance = torch.ones(weight.shape[1])
    variance[3], weight[5, 3] = 100, 50 * weight.abs().max()
    layer.set_grid(layer.grid.fit(weight, variance))
    cost = float(((layer.quantized_matrix() - weight).square() * variance).sum())
    assert rounding_cost(weight, layer.grid, torch.ones(len(weight)), variance) == pytest.approx(
        cost, rel=0.5
    )


def test_the_estimates_for_an_embedding_and_for_rounded_inputs_follow_the_real_kl(prepare):
    model, original = prepare("qwen2", embedding_bits=4), tiny.build("qwen2")
    embedding, head, layers = model.get_input_embeddings(), model.lm_head, trainable_layers(model).values()
    batches = collect(model, tiny.batches(8), 10_000)
    estimate = kl_of_schemes(model, {embedding: [embedding.scheme]}, batches)[embedding][embedding.scheme]
    quantize_outside_blocks(model, [embedding], batches, None)
    with unquantized(set(layers) - {embedding}):
        assert estimate == pytest.approx(tiny.kl(original, model), rel=0.4)

    def rounded(module, args):
        blocks = args[0].unflatten(-1, (-1, 32))
        steps = blocks.abs().amax(-1, keepdim=True) / 127
        return ((blocks / steps).round() * steps).flatten(-2)

    estimate = kl_of_rounded_inputs(model, [head], batches, 32)[head]
    original.double().lm_head.register_forward_pre_hook(rounded)
    assert estimate == pytest.approx(tiny.kl(tiny.build("qwen2"), original), rel=0.3)
