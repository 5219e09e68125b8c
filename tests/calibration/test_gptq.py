from types import SimpleNamespace

import pytest
import torch

from hf_qat.calibration.gptq import ErrorFeedback, quantize_layer, round_group_by_group, round_with_feedback
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.quantize import fake_quantize
from hf_qat.grids.scheme import NAMED_GRIDS


@pytest.mark.parametrize("symmetric", [True, False])
def test_gptq_matches_the_textbook_form(symmetric):
    torch.manual_seed(0)
    grid, weight = IntegerGrid(3, 32, symmetric), torch.randn(8, 160)
    inputs = torch.randn(400, 160) @ torch.randn(160, 160)
    hessian, scales = inputs.T @ inputs + 100 * torch.eye(160), grid.scales(grid.round_to_nearest(weight))

    expected, inverse = weight.double(), hessian.double().inverse()
    for column in hessian.diagonal().argsort(descending=True):
        error = (expected - fake_quantize(expected, scales, scales))[:, column]
        expected = expected - error.outer(inverse[column] / inverse[column, column])
        inverse = inverse - inverse[column].outer(inverse[column]) / inverse[column, column]
    latent, _ = round_with_feedback(weight, ErrorFeedback(hessian), scales)
    torch.testing.assert_close(fake_quantize(latent, scales, scales), expected.float(), atol=1e-4, rtol=0)


def test_passing_errors_between_outputs_lowers_their_cost(prepare):
    torch.manual_seed(0)
    layer, mixing = prepare().model.layers[0].mlp.up_proj, torch.randn(128, 16)
    weight, fisher = layer.matrix.clone(), mixing @ mixing.T

    def cost(known_fisher):
        quantize_layer(layer, weight, ErrorFeedback(torch.eye(64)), known_fisher)
        return (mixing.T @ (layer.quantized().dequantize() - weight)).square().sum()

    assert cost(fisher) < 0.7 * cost(None)


@pytest.mark.parametrize("grid", [each for each in NAMED_GRIDS.values() if each.nearby_changes], ids=str)
def test_choosing_scales_group_by_group_lowers_the_cost(grid):
    torch.manual_seed(0)
    weight, inputs = torch.randn(48, 256), torch.randn(600, 64) @ torch.randn(64, 256)
    hessian = inputs.T @ inputs + 4000 * torch.eye(256)
    feedback = ErrorFeedback.of_inputs(hessian, [SimpleNamespace(grid=grid)])
    assert feedback.keeps_together(grid.group_size) and not ErrorFeedback(hessian).keeps_together(16)

    searched = grid.fit(weight, feedback.uncompensated)
    params, latent, errors = round_group_by_group(weight, feedback, grid, searched)
    scales = grid.rounding_scales(params)
    torch.testing.assert_close(weight - errors, fake_quantize(latent, scales, scales), atol=1e-5, rtol=0)
    _, plain = round_with_feedback(weight, feedback, grid.rounding_scales(searched))
    assert (errors @ hessian * errors).sum() < 0.98 * (plain @ hessian * plain).sum()
