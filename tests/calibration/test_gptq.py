import pytest
import torch

from hf_qat.calibration.gptq import ErrorFeedback, quantize_layer, round_with_feedback
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.quantize import fake_quantize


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
