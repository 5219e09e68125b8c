"""`fake_quantize` in one pass over the weight each way. `grid.quantize` has its plain reference."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_qat.errors import first_line
from hf_qat.grid.quantize import fake_quantize, to_levels
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels.device import computing_in
from hf_qat.log import logger

_SMALLEST_FUSED = 1 << 16
"""A weight below this size stays in the cache between passes, and is not worth a compilation."""
_FUSING_DEVICES = {"cpu", "cuda"}


def fused_fake_quantize(
    weight: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    scheme: Scheme,
    step: Tensor,
    dtype: torch.dtype,
    known: Tensor | None = None,
) -> Tensor:
    """In `dtype`. If the result is `known` from an earlier call, only its gradient is set up."""
    if torch.compiler.is_compiling() or weight.ndim != 2 or not (known is not None or _pays(weight)):
        return fake_quantize(weight, scale, zero, scheme, step).to(dtype)
    return _Fused.apply(weight, scale, zero, scheme, step, dtype, known)


def _pays(weight: Tensor) -> bool:
    return weight.numel() >= _SMALLEST_FUSED and weight.device.type in _FUSING_DEVICES


def _forward(
    weight: Tensor, scale: Tensor, zero: Tensor | None, step: Tensor, scheme: Scheme, dtype: torch.dtype
) -> Tensor:
    return (to_levels(weight, step, zero, scheme) * scale).to(dtype)


def _backward(
    weight: Tensor, scale: Tensor, zero: Tensor | None, step: Tensor, scheme: Scheme, grad: Tensor
) -> tuple[Tensor, Tensor]:
    levels = to_levels(weight, step, zero, scheme)
    is_inside = (weight / step).round() == levels
    return torch.where(is_inside, grad * (scale / step), 0), (levels * grad).sum(1)


def _run(kernel: Callable[..., Any], weight: Tensor, *others: Any) -> Any:
    """Compiled where that pays and works."""
    if _pays(weight):
        try:
            with computing_in(torch.float32, weight.device):
                return _compiled(kernel)(weight, *others)
        except torch._dynamo.exc.TorchDynamoException as error:
            _FUSING_DEVICES.discard(weight.device.type)
            logger.warning(
                "Fake quantization cannot be compiled (%s), so steps are slower: install a C++ compiler.",
                first_line(error),
            )
    return kernel(weight, *others)


@cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    # Triton's usual division is approximate, which would change codes.
    options: dict[str, Any] = {"eager_numerics.division_rounding": True}
    limits: dict[str, Any] = {"recompile_limit": 64, "isolate_recompiles": True}
    return torch.compile(kernel, dynamic=True, options=options, **limits)


class _Groups:
    """Views with each group along dimension 1, in the order of memory. Conv1D's weight is transposed."""

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        self._is_transposed = not weight.is_contiguous() and weight.T.is_contiguous()
        self._rows, self._groups = scale.shape

    def split(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if self._is_transposed:
            return tensor.T.contiguous().view(self._groups, -1, self._rows).detach()
        return tensor.contiguous().view(self._rows * self._groups, -1).detach()

    def join(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1, self._rows).T if self._is_transposed else tensor.view(self._rows, -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None,
        scheme: Scheme,
        step: Tensor,
        dtype: torch.dtype,
        known: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(weight, scale, zero, step)
        ctx.scheme, groups = scheme, _Groups(weight, scale)
        if known is not None:
            return known.detach()
        return groups.join(_run(_forward, *map(groups.split, (weight, scale, zero, step)), scheme, dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        groups = _Groups(*saved[:2])
        grads = _run(_backward, *map(groups.split, saved), ctx.scheme, groups.split(grad))
        return *map(groups.join, grads), None, None, None, None, None
