"""Ways to choose a static range from the sizes of the inputs seen so far.

All work from a histogram whose bins are the leading bits of a float. So they need no range in advance, and
what several batches or processes saw simply adds up.
"""

import torch
from torch import Tensor

from hf_qat.grids.activations import HALF_RANGE

OBSERVERS = ("min-max", "moving-average", "percentile", "mse")
_DROPPED_BITS = 19
"""Of a float's mantissa. The four that remain give 16 bins to an octave."""
_FIRST_BIN, BINS = (127 - 24) * 16, 48 * 16
"""The bins run from 2^-24 to 2^24."""
_MOMENTUM = 0.9
_PERCENTILE = 0.9999


def histogram_of(inputs: Tensor) -> Tensor:
    """The counts of the inputs' sizes, in fp32, which every device can add up among processes."""
    bins = (inputs.detach().float().abs().flatten().view(torch.int32) >> _DROPPED_BITS) - _FIRST_BIN
    return torch.bincount(bins.clamp_(0, BINS - 1), minlength=BINS).float()


def next_range(observer: str, current: float, latest: Tensor, so_far: Tensor) -> float:
    """The largest size that is not clipped. `current` is 0 at first, and `so_far` includes `latest`."""
    edges = ((torch.arange(BINS + 1, dtype=torch.int32) + _FIRST_BIN) << _DROPPED_BITS).view(torch.float32)
    tops, counts = edges[1:].double(), so_far.cpu().double()
    if observer == "moving-average":
        peak = float(tops[latest.cpu() > 0].max())
        return _MOMENTUM * current + (1 - _MOMENTUM) * peak if current else peak
    if observer == "min-max":
        return float(tops[counts > 0].max())
    if observer == "percentile":
        return float(tops[counts.cumsum(0) >= _PERCENTILE * counts.sum()].min())
    is_seen = counts > 0
    sizes, ranges = ((edges[:-1] + edges[1:]) / 2)[is_seen], tops[is_seen].unsqueeze(-1)
    # What is far below one step becomes zero, and the rest is off by a uniform share of a step.
    rounding = torch.minimum(sizes.square(), (ranges / HALF_RANGE).square() / 12)
    errors = torch.where(sizes > ranges, (sizes - ranges).square(), rounding) @ counts[is_seen]
    return float(ranges[errors.argmin()])
