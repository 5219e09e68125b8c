"""The product of INT8 inputs and INT8 weights."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_qat.kernels.device import computing_in

_FEWEST_CUDA_ROWS = 32
_QUICK_WITHOUT_VNNI = 1 << 24
"""The multiplications up to which torch's kernel is quick enough on any CPU."""


def integer_product(inputs: Tensor, codes: Tensor) -> Tensor:
    """`inputs @ codes.T` in fp32, for `[tokens, width]` whole numbers in fp32 and `[out, width]` int8."""
    if not _has_fast_kernel(inputs, codes):
        with computing_in(torch.float32, inputs.device):
            return inputs @ codes.float().T
    padding = max(0, _FEWEST_CUDA_ROWS - len(inputs)) if inputs.is_cuda else 0
    return torch._int_mm(pad(inputs.to(torch.int8), (0, 0, 0, padding)), codes.T)[: len(inputs)].float()


def _has_fast_kernel(inputs: Tensor, codes: Tensor) -> bool:
    """Without VNNI, torch's kernel is a plain loop: 20 times slower than fp32 for a long prompt."""
    if not inputs.is_cpu:
        return inputs.is_cuda
    is_small = len(inputs) <= 4 or len(inputs) * codes.numel() <= _QUICK_WITHOUT_VNNI
    return is_small or bool(torch.cpu.get_capabilities().get("avx512_vnni"))
