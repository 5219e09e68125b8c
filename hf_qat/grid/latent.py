"""The float weight that a layer rounds, and how a frozen one is held in one byte (LR-QAT, Bondarenko 2024).

The byte's high bits are the code. Its low bits say where between two codes the weight lay, so that a small
update already moves the weights that are near an edge.
"""

import torch
from torch import Tensor

from hf_qat.grid.quantize import grouped, quantize, to_steps
from hf_qat.grid.scheme import Scheme

LARGEST_RANK = 256


def compact(weight: Tensor, step: Tensor, zero: Tensor | None, scheme: Scheme) -> Tensor:
    """An int8 base with the same codes as `weight`."""
    places = 1 << (8 - scheme.bits)
    codes, steps = quantize(weight, step, zero, scheme), to_steps(weight, step)
    if zero is not None:
        steps.add_(zero.unsqueeze(-1))
    place = steps.flatten(-2).sub_(codes).add_(0.5).mul_(places).clamp_(0, places - 1).to(torch.int8)
    return place.add_(codes, alpha=places)


def latent_weight(
    base: Tensor,
    step: Tensor,
    zero: Tensor | None,
    scheme: Scheme,
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
) -> Tensor:
    """base + lora_b @ lora_a in fp32, for a base in float or from `compact`."""
    weight = base.float()
    if base.dtype == torch.int8:
        places = 1 << (8 - scheme.bits)
        steps = grouped(weight, step.shape[-1]).div_(places).sub_(0.5 - 0.5 / places)
        if zero is not None:
            steps.sub_(zero.unsqueeze(-1))
        steps.mul_(step.unsqueeze(-1))
    if lora_a is None or lora_b is None:
        return weight
    # The update takes the weight's order in memory: adding across orders is many times slower.
    is_transposed = weight.ndim == 2 and not weight.is_contiguous()
    return (_update(lora_b.T, lora_a.T).T if is_transposed else _update(lora_a, lora_b)).add_(weight)


def _update(lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """A product that is the same number on every device, in every precision mode and for any subset of rows.

    Otherwise a weight on the edge between two codes would get one in training and the other in the file.
    """
    with torch.autocast(lora_a.device.type, enabled=False):
        return _coarse(lora_b, lora_b.detach().abs().amax(-1, keepdim=True)) @ _coarse(
            lora_a, lora_a.detach().abs().amax(0, keepdim=True)
        )


def _coarse(factor: Tensor, largest: Tensor) -> Tensor:
    """Whole multiples, up to 256, of a power of two. LARGEST_RANK products of those sum exactly in fp32."""
    # The power of two below each, from its exponent's bits: MPS has no frexp, and CUDA's pow is not exact.
    unit = (largest.float().clamp_min(2.0**-40).view(torch.int32) & 0x7F800000).view(torch.float32) * 2.0**-7
    return (factor.detach() / unit).round() * unit + (factor - factor.detach())
