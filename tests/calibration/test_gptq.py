from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_check.stages.rounding import example, fit_and_round
from hf_qat import calibrate
from hf_qat.calibration.gptq import ErrorFeedback, quantize_group
from hf_qat.grids.grid import GridParams
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.quantize import fake_quantize, positions
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.kernels import compiling, feedback
from tests import tiny
from tests.kernels.compiler import needs_compiler
from tests.tiny import assert_same


def rounded(grid, inputs, weight):
    latent, errors, *params = (
        each[0] for each in fit_and_round(grid, ErrorFeedback.stacked([inputs]), weight[None])
    )
    return latent, errors, grid.rounding_scales(GridParams(**dict(zip(grid.specs, params, strict=True))))


@pytest.mark.parametrize("symmetric", [True, False])
def test_gptq_and_coordinate_descent_match_their_textbook_forms(symmetric, monkeypatch):
    monkeypatch.setattr(feedback, "_RELAXATIONS", (1, 1))
    torch.manual_seed(0)
    grid, weight = IntegerGrid(3, 32, symmetric), torch.randn(8, 672)
    inputs = torch.randn(900, 160) @ torch.randn(160, 672) / 4
    hessian = inputs.T @ inputs + 4000 * torch.eye(672)
    latent, _, scales = rounded(grid, ErrorFeedback.of(hessian), weight)

    expected, inverse = weight.double(), hessian.double().inverse()
    for column in hessian.diagonal().argsort(descending=True):
        error = (expected - fake_quantize(expected, scales, scales))[:, column]
        expected = expected - error.outer(inverse[column] / inverse[column, column])
        inverse = inverse - inverse[column].outer(inverse[column]) / inverse[column, column]
    after_gptq, hessian = expected.clone(), hessian.double()
    for column in hessian.diagonal().argsort(descending=True).tolist() * 2:
        expected[:, column] += (weight - expected) @ hessian[column] / hessian[column, column]
        expected = fake_quantize(expected, scales, scales).double()
    torch.testing.assert_close(fake_quantize(latent, scales, scales), expected.float(), atol=1e-4, rtol=0)
    before, after = ((each @ hessian * each).sum() for each in (weight - after_gptq, weight - expected))
    assert after < before


@pytest.mark.parametrize("settings", [{}, {"symmetric": False}, {"grid": "iq4_nl"}, {"grid": "nvfp4"}])
def test_passing_errors_between_outputs_lowers_their_cost(prepare, settings):
    torch.manual_seed(0)
    layer, mixing = prepare(**settings).model.layers[0].mlp.up_proj, torch.randn(128, 16)
    weight, fisher = layer.matrix.clone(), mixing @ mixing.T

    def cost(fishers, tokens=0):
        quantize_group({layer: weight}, ErrorFeedback.of(torch.eye(64)), fishers, tokens)
        return (mixing.T @ (layer.quantized().dequantize() - weight)).square().sum()

    assert cost({layer: fisher.clone()}, 10**6) < cost({layer: fisher}) < 0.7 * cost({})


@pytest.mark.parametrize(
    "grid",
    [*(each for each in NAMED_GRIDS.values() if each.nearby_changes), IntegerGrid(4, 64, signed_scales=True)],
    ids=str,
)
def test_choosing_scales_group_by_group_lowers_the_cost(grid, monkeypatch):
    torch.manual_seed(0)
    weight, inputs = torch.randn(48, 256), torch.randn(600, 64) @ torch.randn(64, 256)
    hessian = inputs.T @ inputs + 4000 * torch.eye(256)
    inputs = ErrorFeedback.of_inputs(hessian, [SimpleNamespace(grid=grid)])
    assert inputs.keeps_together(grid.group_size) and not ErrorFeedback.of(hessian).keeps_together(16)

    latent, errors, scales = rounded(grid, inputs, weight)
    torch.testing.assert_close(weight - errors, fake_quantize(latent, scales, scales), atol=1e-5, rtol=0)
    monkeypatch.setattr(ErrorFeedback, "keeps_together", lambda *_: False)
    _, plain, _ = rounded(grid, inputs, weight)
    assert (errors @ hessian * errors).sum() < 0.98 * (plain @ hessian * plain).sum()


@pytest.mark.parametrize(
    "grid", [IntegerGrid(3, 32, False), NAMED_GRIDS["nvfp4"], NAMED_GRIDS["q2_k"]], ids=str
)
def test_a_batch_is_rounded_as_each_of_its_weights_alone(grid):
    inputs, weight = example(grid, 2, 9, 256, "cpu")
    shared = torch.tensor([2.0**-6, 2.0**-4]).view(2, 1, 1).expand(2, 9, 1)
    together = fit_and_round(grid, inputs, weight, shared)
    for own in slice(0, 1), slice(1, 2):
        alone = fit_and_round(grid, ErrorFeedback(*(each[own] for each in inputs)), weight[own], shared[own])
        torch.testing.assert_close([each[own] for each in together], alone, atol=1e-4, rtol=0)


@needs_compiler
def test_without_a_compiler_it_says_so_once_and_gives_the_same_codes(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "FUSING_DEVICES", {"cpu"})
    given = IntegerGrid(4, 64), *example(IntegerGrid(4, 64), 1, 9, 256, "cpu")
    compiled = fit_and_round(*given)
    assert not caplog.text
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(feedback, "cpp_library", compiling.cpp_library.__wrapped__)
    assert_same(fit_and_round(*given), compiled)
    assert caplog.text.count("cannot be compiled") == 1 and "set CXX" in caplog.text


@pytest.mark.parametrize("settings", [{"symmetric": False}, {"grid": "iq4_nl"}])
def test_the_objective_moves_latent_weights_but_no_code(settings, prepare):
    def offsets(objective):
        calibrate(model := prepare(**settings), tiny.batches(1), objective=objective)
        layer = model.model.layers[0].mlp.up_proj
        found = positions(layer.matrix, layer.grid.rounding_scales(layer.params)) - layer.quantized().codes
        return tiny.weights(model), float(((found.abs() - 0.493).abs() < 0.007).float().mean())

    weights, (distilling, unknown, tuning) = zip(*map(offsets, ("distill", None, "finetune")), strict=True)
    assert_same(weights[1:], weights[:2])
    assert unknown == 0 and distilling < tuning / 2 and tuning == pytest.approx(0.028, abs=0.008)
