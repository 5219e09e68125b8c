"""Ways to choose the scales and zero points of a weight."""

import torch
from torch import Tensor

from hf_qat.grid.quantize import fake_quantize, grouped, round_scale
from hf_qat.grid.scheme import Scheme

_CANDIDATES = 14
# Fewer levels make it pay to clip more of the range.
_NARROWEST_RANGE = {2: 0.35, 3: 0.5, 4: 0.65, 8: 0.98}
_WIDEST_RANGE = {2: 1.15, 3: 1.15, 4: 1.15, 8: 1.04}


def min_max_grid(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The scale and zero whose levels span each group: plain round-to-nearest."""
    low, high = _group_range(weight, scheme)
    if scheme.symmetric:
        return round_scale(torch.maximum(high, -low) / (scheme.max_code + 0.5)), None
    scale = round_scale((high - low) / (scheme.max_code - scheme.min_code))
    return scale, _centring_zero(low, high, scale, scheme)


def search_grid(weight: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """For each group, the candidate with the least squared error, weighted by `importance` (`[in]`)."""
    low, high = _group_range(weight, scheme)
    if scheme.symmetric:
        tightest = torch.maximum(high / (scheme.max_code + 0.5), low / (scheme.min_code - 0.5))
    else:
        tightest = (high - low) / (1 << scheme.bits)

    def error_of(scale: Tensor, zero: Tensor | None) -> Tensor:
        error = fake_quantize(weight, scale, zero, scheme).sub_(weight).square_().mul_(importance)
        return grouped(error, scale.shape[-1]).sum(-1)

    best_scale, best_zero = min_max_grid(weight, scheme)
    least_error = error_of(best_scale, best_zero)
    for share in torch.linspace(_WIDEST_RANGE[scheme.bits], _NARROWEST_RANGE[scheme.bits], _CANDIDATES):
        scale = round_scale(tightest * share.item())
        zero = None if scheme.symmetric else _centring_zero(low * share, high * share, scale, scheme)
        error = error_of(scale, zero)
        better = error < least_error
        least_error = torch.where(better, error, least_error)
        best_scale = torch.where(better, scale, best_scale)
        if zero is not None and best_zero is not None:
            best_zero = torch.where(better, zero, best_zero)
    return best_scale, best_zero


def _group_range(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Each group's lowest and highest value, widened to hold zero."""
    groups = grouped(weight.float(), scheme.groups(weight.shape[-1]))
    return groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)


def _centring_zero(low: Tensor, high: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    middle_code = (scheme.min_code + scheme.max_code) / 2
    return (middle_code - (low + high) / (2 * scale)).round().clamp(scheme.min_code, scheme.max_code)
