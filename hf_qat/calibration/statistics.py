"""Sums of products of activations."""

import torch
from torch import Tensor

from hf_qat.kernels.device import ambient_dtype, computing_in, fastest_dtype

_DAMPING = 0.01


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in fp32, for `[tokens, width]` activations that autocast would round anyway."""
    device = left.device
    in_bf16 = ambient_dtype(device) == fastest_dtype(device) == torch.bfloat16
    with computing_in(torch.float32, device):
        if not in_bf16:
            return left.float().T @ right.float()
        # A bf16 product is summed in fp32 and then rounded. A second one recovers what was rounded away.
        left, right = left.bfloat16().T.contiguous(), right.bfloat16()
        rounded = left @ right
        return torch.addmm(rounded, left, right, beta=-1).float().add_(rounded)


def damped(hessian: Tensor) -> Tensor:
    """Positive definite, whatever the data were: dead inputs, too few tokens or an overflow."""
    mean = hessian.diagonal().mean()
    identity = torch.eye(len(hessian), device=hessian.device)
    return hessian / mean + _DAMPING * identity if mean > 0 and hessian.isfinite().all() else identity
