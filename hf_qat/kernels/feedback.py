"""GPTQ's loop over columns, in which each column's rounding error passes to those after it.

A sweep of coordinate descent is the same loop, with other shares of the errors.

Between tiles of columns the errors pass by matrix products. Within a tile that is one kernel, in C++ on a CPU
and in Triton on CUDA. Both take the steps of `_plain` in its order, without fused multiply-adds, and so give
its results bit for bit.
"""

import ctypes
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hf_qat.grids.levels import Levels, TableLevels, ends
from hf_qat.grids.quantize import Scales
from hf_qat.kernels.compiling import address, cpp_library, run_kernel
from hf_qat.kernels.products import matmul

TILE = 128
_SOURCE = Path(__file__).with_suffix(".cpp")
_SPAN = 512
"""The columns to which all earlier errors pass in one product. A tile alone would make that too thin."""
_RELAXATIONS = (1.1, 1.05, 1.0)
"""One for each sweep of descent. Overshooting a little at first gets it out of shallow minima."""


class Sweep(NamedTuple):
    """A batch of transposed weights, with their columns in the order of rounding. All are contiguous."""

    weight: Tensor
    """`[batch, in, out]`, as are the next two."""
    latent: Tensor
    """The weight plus the errors that have been passed to it."""
    errors: Tensor
    """The weight less its rounded latent value."""
    feedback: Tensor
    """`[batch, in, in]`: the share of the i-th column's error that the j-th takes on."""
    costs: Tensor
    """`[batch, in]`: what a squared rounding error costs in each column."""
    groups: Tensor
    """`[batch, in]`: each column's group."""
    chosen: Tensor
    """`[batch, groups, out]`: which of the choices of scales was taken."""
    step: Tensor
    """`[batch, groups, choices, out]`, as are the next two."""
    offset: Tensor | None
    zero: Tensor | None


def round_columns(
    weight: Tensor,
    feedback: Tensor,
    costs: Tensor,
    groups: Tensor,
    scales: Scales,
    latent: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `latent`, `errors` and `chosen`. `Sweep` describes them and the arguments.

    With several choices of scales, a group's columns must lie together. It keeps the cheapest choice.
    `latent` starts as the weight, unless one is given to be overwritten.
    """
    batch, count, choices, rows = scales.step.shape
    weight, width, chosen = weight.contiguous(), weight.shape[1], groups.new_zeros(batch, count, rows)
    given = (each.contiguous() for each in (feedback, costs, groups))
    own = weight.clone() if latent is None else latent.contiguous(), torch.empty_like(weight)
    sweep = Sweep(weight, *own, *given, chosen, *scales.map(Tensor.contiguous)[1:])  # type: ignore[call-arg]
    tile = width // count if choices > 1 else TILE

    def pass_on(source: slice, target: slice) -> None:
        if source.start < source.stop:
            sweep.latent[:, target].baddbmm_(feedback[:, source, target].mT, sweep.errors[:, source])

    for start in range(0, width, tile):
        span, stop = start - start % _SPAN, min(start + tile, width)
        if start == span:
            pass_on(slice(0, span), slice(span, span + _SPAN))
        pass_on(slice(span, start), slice(start, stop))
        run_kernel(weight.device, KERNELS, _plain, sweep, scales.levels, start, stop)
    return sweep.latent, sweep.errors, chosen


def descend(
    weight: Tensor, errors: Tensor, shares: Tensor, costs: Tensor, groups: Tensor, scales: Scales
) -> tuple[Tensor, Tensor]:
    """Rounds each column in turn to the level that is best given all others. Returns `latent` and `errors`.

    `costs` is the Hessian's diagonal, `shares` has its columns divided by that, and `scales` has one choice.
    A latent weight is the best real value, so at an edge its two codes are equally good.
    """
    diagonal = costs.unsqueeze(-1)
    for relaxation in _RELAXATIONS:
        rounded = weight - errors
        # shares.mT @ errors, by the Hessian's symmetry. A CPU is slow to transpose the larger matrix.
        start = rounded.addcdiv(matmul(shares, errors * diagonal), diagonal, value=relaxation)
        latent, changes, _ = round_columns(rounded, shares, costs, groups, scales, start)
        errors = errors + changes
    return latent, errors


def _plain(sweep: Sweep, levels: Levels, start: int, stop: int) -> None:
    tile, choices = slice(start, stop), sweep.step.shape[2]
    places = torch.arange(len(sweep.groups), device=sweep.groups.device), sweep.groups[:, tile].T
    # These have the column first, then the batch, the choice and the row.
    scales = Scales(levels, sweep.step, sweep.offset, sweep.zero).map(itemgetter(places))
    latent, errors = (
        each[:, tile, None].transpose(0, 1).repeat(1, 1, choices, 1) for each in (sweep.latent, sweep.weight)
    )
    feedback, cost = sweep.feedback[:, tile, tile, None, None].movedim(0, 2), torch.zeros_like(latent[0])
    for column in range(stop - start):
        nearest = scales.map(itemgetter(column)).nearest_weight(latent[column])
        latent[column + 1 :] += feedback[column, column + 1 :] * errors[column].sub_(nearest)
        if choices > 1:
            cost += nearest.sub_(latent[column]).square_().mul_(sweep.costs[:, start + column, None, None])
    best = cost.min(1, keepdim=True).indices
    sweep.chosen[places[0], places[1][0]] = best[:, 0]
    for whole, tried in (sweep.latent, latent), (sweep.errors, errors):
        whole[:, tile] = tried.gather(2, best.expand(len(tried), -1, -1, -1))[:, :, 0].transpose(0, 1)


def _in_cpp(sweep: Sweep, levels: Levels, start: int, stop: int) -> None:
    values = levels.values if isinstance(levels, TableLevels) else ends(levels)
    cpp_library(_SOURCE).round_tile(
        *map(address, sweep),
        *map(ctypes.c_int64, (*sweep.step.shape, sweep.weight.shape[1], start, stop)),
        (ctypes.c_float * len(values))(*values),
        ctypes.c_int64(len(values)),
    )


def _in_triton(sweep: Sweep, levels: Levels, start: int, stop: int) -> None:
    from hf_qat.kernels.feedback_triton import round_tile

    batch, groups, choices, rows = sweep.step.shape
    round_tile[rows, batch](
        *(*sweep, groups, rows, sweep.weight.shape[1], start, stop),
        LEVELS=levels.values if isinstance(levels, TableLevels) else ends(levels),
        CHOICES=choices,
        LANES=1 << (choices - 1).bit_length(),
        COLUMNS=TILE if choices == 1 else stop - start,
        num_warps=1,
        enable_fp_fusion=False,
    )


KERNELS: dict[str, Callable[..., None]] = {"cpu": _in_cpp, "cuda": _in_triton}
