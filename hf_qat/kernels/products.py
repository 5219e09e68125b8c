"""Matrix products. In fp32, torch gives a CPU's to MKL, which leaves AMD's AVX-512 unused. oneDNN uses it."""

from functools import cache

import torch
from torch import Tensor, nn

from hf_qat.integrations.private_names import onednn_linear

_FEWEST_MULTIPLICATIONS = 1 << 22
"""oneDNN builds a kernel for each shape, which a smaller product would not repay."""


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for two matrices or two batches of them. It is best if `left` is contiguous."""
    if not _suits_onednn(left, right):
        return left @ right
    if left.ndim == 2:
        return onednn_linear(left, right.T)
    return torch.stack([onednn_linear(first, second.T) for first, second in zip(left, right, strict=True)])


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, for matrices."""
    if _suits_onednn(left, right):
        total += onednn_linear(left, right.T)
    else:
        total.addmm_(left, right)


def takes_any_strides(tensor: Tensor) -> bool:
    """Whether products are as quick on a transposed view of it. oneDNN's, as in a CPU's bf16, are not."""
    return not tensor.is_cpu or (tensor.dtype == torch.float32 and not _is_amd_with_avx512())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, which a weight of a class of its own still gets."""
    if bias is None and type(weight) in (Tensor, nn.Parameter) and _suits_onednn(inputs, weight.T):
        return onednn_linear(inputs, weight)
    return nn.functional.linear(inputs, weight, bias)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad))
        and left.ndim == right.ndim
        and left.shape[-2] * right.shape[-2:].numel() >= _FEWEST_MULTIPLICATIONS
        and _is_amd_with_avx512()
    )


@cache
def _is_amd_with_avx512() -> bool:
    capabilities = torch.cpu.get_capabilities()
    is_amd = "AMD" in capabilities.get("cpu_name", "")
    return is_amd and bool(capabilities.get("avx512_f")) and torch.backends.mkldnn.is_available()
