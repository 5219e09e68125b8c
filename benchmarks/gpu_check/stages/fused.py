"""The compiled kernels of training, against plain PyTorch on the CPU."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import DTYPES, Bench, Checks, Figure
from benchmarks.gpu_check.comparing import TOLERANCE, differing, relative_error, worst
from hf_qat.grid.latent import compact, latent_weight
from hf_qat.grid.quantize import fake_quantize, learned_scale
from hf_qat.grid.scales import min_max_grid
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels.divergence import kl_and_gradient
from hf_qat.kernels.fake_quant import fused_fake_quantize, quantized_linear

_ROWS, _WIDTH = 200, 384
_CASES = [
    (Scheme(4, 64), False, "fp32"),
    (Scheme(4, 128), True, "bf16"),
    (Scheme(3, 32, symmetric=False), True, "fp16"),
    (Scheme(8, -1), False, "bf16"),
]


def checks(bench: Bench) -> Checks:
    found: Checks = {}
    for scheme, transposed, precision in _CASES[:1] if bench.is_tiny else _CASES:
        name = f"{scheme}{', transposed' * transposed}, {precision}"
        found[f"weight: {name}"] = partial(_weight, bench, scheme, transposed, precision)
        found[f"layer: {name}"] = partial(_layer, bench, scheme, transposed, precision)
    for precision in ["bf16"] if bench.is_tiny else DTYPES:
        found[f"KL: {precision}"] = partial(_divergence, bench, precision)
    return {**found, "low-rank update": partial(_update, bench)}


def _weight(bench: Bench, scheme: Scheme, transposed: bool, precision: str) -> Iterator[Figure]:
    weight, step, zero = _on_edges(scheme, transposed)
    scale, dtype = (1.1 * step).bfloat16().float(), DTYPES[precision]
    grad = torch.randn(weight.shape).to(dtype)
    leaves, moved = _leaves(bench, weight, scale)
    expected = fake_quantize(leaves[0], leaves[1], zero, scheme, step).to(dtype)
    actual = fused_fake_quantize(moved[0], moved[1], _to(bench, zero), scheme, step.to(bench.device), dtype)
    yield Figure("Weights that differ", differing(actual, expected), 0)
    yield _gradients(actual, moved, expected, leaves, grad, TOLERANCE["fp32"])


def _layer(bench: Bench, scheme: Scheme, transposed: bool, precision: str) -> Iterator[Figure]:
    weight, step, zero = _on_edges(scheme, transposed)
    inputs, bias, grad = (
        torch.randn(shape).to(DTYPES[precision]) for shape in [(5, _WIDTH), (_ROWS,), (5, _ROWS)]
    )
    # The scales lie on bf16 numbers, so that the last bit of exp cannot change how they are rounded.
    log_gain = ((1.1 * step).bfloat16().float() / step).log()
    leaves, moved = _leaves(bench, inputs, weight, log_gain, bias)
    quantized = fake_quantize(leaves[1], learned_scale(step, leaves[2]), zero, scheme, step)
    expected = leaves[0].float() @ quantized.T + leaves[3].float()
    grid = _to(bench, zero), scheme, step.to(bench.device)
    actual = quantized_linear(moved[0], moved[1], moved[2], *grid, moved[3])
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
    scheme = Scheme(4, 64)
    weight, step, _ = _on_edges(scheme, transposed=False)
    factors = torch.randn(256, _WIDTH), torch.randn(_ROWS, 256) * torch.logspace(-9, 0, _ROWS).unsqueeze(-1)

    def latent(weight: Tensor, step: Tensor, *factors: Tensor) -> Tensor:
        return latent_weight(compact(weight, step, None, scheme), step, None, scheme, *factors)

    expected, before = latent(weight, step, *factors), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with bench.autocast("bf16"):
            actual = latent(*(each.to(bench.device) for each in (weight, step, *factors)))
    finally:
        torch.set_float32_matmul_precision(before)
    yield Figure("Weights that differ under TF32 and autocast", differing(actual, expected), 0)


def _on_edges(scheme: Scheme, transposed: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Some weights are clipped. Half lie between two codes, where an approximate division shows."""
    torch.manual_seed(0)
    weight = torch.randn(_ROWS, _WIDTH)
    step, zero = min_max_grid(0.7 * weight, scheme)
    steps = step.repeat_interleave(_WIDTH // step.shape[1], 1)
    weight[:, ::2] = (((weight / steps).floor() + 0.5) * steps)[:, ::2]
    return weight.T.contiguous().T if transposed else weight, step, zero


def _to(bench: Bench, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to(bench.device)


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
