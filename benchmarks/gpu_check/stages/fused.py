"""The compiled kernels of training, against plain PyTorch on the CPU."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import DTYPES, Bench, Checks, Figure
from benchmarks.gpu_check.comparing import TOLERANCE, differing, relative_error, worst
from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.latent import LatentState, compact
from hf_qat.grids.quantize import Scales, fake_quantize, from_positions, positions
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.kernels.divergence import kl_and_gradient
from hf_qat.kernels.fake_quant import fused_fake_quantize, quantized_linear

_ROWS, _WIDTH = 200, 512
_CASES: list[tuple[Grid, bool, str]] = [
    (IntegerGrid(4, 64), False, "fp32"),
    (IntegerGrid(4, 128), True, "bf16"),
    (IntegerGrid(3, 32, symmetric=False), True, "fp16"),
    (IntegerGrid(8, -1), False, "bf16"),
    *((grid, False, "bf16") for grid in NAMED_GRIDS.values()),
]


def checks(bench: Bench) -> Checks:
    found: Checks = {}
    for grid, transposed, precision in _CASES[:1] if bench.is_tiny else _CASES:
        name = f"{grid}{', transposed' * transposed}, {precision}"
        found[f"weight: {name}"] = partial(_weight, bench, grid, transposed, precision)
        found[f"layer: {name}"] = partial(_layer, bench, grid, transposed, precision)
    for precision in ["bf16"] if bench.is_tiny else DTYPES:
        found[f"KL: {precision}"] = partial(_divergence, bench, precision)
    return {**found, "low-rank update": partial(_update, bench)}


def _weight(bench: Bench, grid: Grid, transposed: bool, precision: str) -> Iterator[Figure]:
    weight, params = _on_edges(grid, transposed)
    dtype = DTYPES[precision]
    grad = torch.randn(weight.shape).to(dtype)
    leaves, moved = _leaves(bench, weight, _learned_scale(grid, params))
    expected = fake_quantize(leaves[0], *_scales(grid, params, leaves[1])).to(dtype)
    actual = fused_fake_quantize(moved[0], *_scales(grid, params, moved[1]), dtype)
    yield Figure("Weights that differ", differing(actual, expected), 0)
    yield _gradients(actual, moved, expected, leaves, grad, TOLERANCE["fp32"])


def _layer(bench: Bench, grid: Grid, transposed: bool, precision: str) -> Iterator[Figure]:
    weight, params = _on_edges(grid, transposed)
    inputs, bias, grad = (
        torch.randn(shape).to(DTYPES[precision]) for shape in [(5, _WIDTH), (_ROWS,), (5, _ROWS)]
    )
    leaves, moved = _leaves(bench, inputs, weight, _learned_scale(grid, params), bias)
    quantized = fake_quantize(leaves[1], *_scales(grid, params, leaves[2]))
    expected = leaves[0].float() @ quantized.T + leaves[3].float()
    actual = quantized_linear(moved[0], moved[1], *_scales(grid, params, moved[2]), moved[3])
    yield Figure("Error of the outputs", relative_error(actual, expected), TOLERANCE[precision] / 4)
    yield _gradients(actual, moved, expected, leaves, grad, TOLERANCE[precision] / 4)


def _divergence(bench: Bench, precision: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    student, teacher = (3 * torch.randn(2, 9, 5000)).to(DTYPES[precision])
    teacher[:, 0] = -torch.inf
    leaf = student.double().requires_grad_()
    terms = torch.nn.functional.kl_div(leaf.log_softmax(-1), teacher.double().softmax(-1), reduction="none")
    divergences, gradient = kl_and_gradient(student.to(bench.device), teacher.to(bench.device))
    yield Figure("Error of the KL", relative_error(divergences, terms.sum(-1)), TOLERANCE["fp32"])
    error = relative_error(gradient, torch.autograd.grad(terms.sum(), leaf)[0])
    yield Figure("Error of its gradient", error, TOLERANCE[precision] / 4)


def _update(bench: Bench) -> Iterator[Figure]:
    """It must be the same number everywhere, or a weight on an edge would be saved with another code."""
    grid = IntegerGrid(4, 64)
    weight, (step, *_) = _on_edges(grid, transposed=False)
    factors = torch.randn(256, _WIDTH), torch.randn(_ROWS, 256) * torch.logspace(-9, 0, _ROWS).unsqueeze(-1)

    def latent(weight: Tensor, step: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        base = compact(weight, grid, GridParams(step))
        return LatentState.of(
            {"weight": base, "base_scale": step, "lora_a": lora_a, "lora_b": lora_b}
        ).latent(grid)

    expected, before = latent(weight, step, *factors), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with bench.autocast("bf16"):
            actual = latent(*(each.to(bench.device) for each in (weight, step, *factors)))
    finally:
        torch.set_float32_matmul_precision(before)
    yield Figure("Weights that differ under TF32 and autocast", differing(actual, expected), 0)


def _on_edges(grid: Grid, transposed: bool) -> tuple[Tensor, GridParams]:
    """Some weights are clipped. Half lie between two codes, where an approximate division shows."""
    torch.manual_seed(0)
    weight = torch.randn(_ROWS, _WIDTH)
    params = grid.round_to_nearest(0.7 * weight)
    scales = grid.scales(params)
    weight[:, ::2] = from_positions(positions(weight, scales).floor() + 0.5, scales)[:, ::2]
    return weight.T.contiguous().T if transposed else weight, params


def _learned_scale(grid: Grid, params: GridParams) -> Tensor:
    return grid.specs["scale"].round(1.125 * params.scale)


def _scales(grid: Grid, params: GridParams, scale: Tensor) -> tuple[Scales, Scales]:
    """The learned ones, with this `scale`, and the frozen ones. Both are on its device."""
    params = params.map(lambda each: each.to(scale.device))
    return grid.scales(params._replace(scale=scale)), grid.rounding_scales(params)


def _leaves(bench: Bench, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """On the CPU, and on the device."""
    moved = [each.to(bench.device, copy=True).requires_grad_() for each in tensors]
    return [each.requires_grad_() for each in tensors], moved


def _gradients(
    actual: Tensor, moved: list[Tensor], expected: Tensor, leaves: list[Tensor], grad: Tensor, limit: float
) -> Figure:
    ours = torch.autograd.grad(actual, moved, grad.to(actual))
    plain = torch.autograd.grad(expected, leaves, grad.to(expected))
    return Figure("Worst error of a gradient", worst(list(map(relative_error, ours, plain))), limit)
