"""Rounds a tile of columns with error feedback. `feedback` has the plain reference, and the arguments."""

import triton
import triton.language as tl

_ROUNDER = tl.constexpr(1.5 * 2**23)
"""A sum with it has no fraction, and ties go to even."""


@triton.jit
def _nearest(
    values: tl.tensor, step: tl.tensor, offset: tl.tensor, zero: tl.tensor, LEVELS: tl.constexpr
) -> tl.tensor:
    """Two `LEVELS` are the ends of a run of integers, and more are a table."""
    steps = tl.div_rn(values + offset, step)
    if len(LEVELS) == 2:
        level = (tl.minimum(tl.maximum(steps, LEVELS[0] - zero), LEVELS[1] - zero) + _ROUNDER) - _ROUNDER
    else:
        level = tl.full(steps.shape, LEVELS[0], tl.float32)
        for at in tl.static_range(1, len(LEVELS)):
            level = tl.where(steps > (LEVELS[at - 1] + LEVELS[at]) / 2, LEVELS[at], level)
    return level * step - offset


@triton.jit(do_not_specialize=["groups", "rows", "width", "start", "stop"])
def round_tile(
    weights: tl.tensor,
    latents: tl.tensor,
    errors: tl.tensor,
    feedback: tl.tensor,
    costs: tl.tensor,
    group_of: tl.tensor,
    chosen: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
    zeros: tl.tensor,
    groups: int,
    rows: int,
    width: int,
    start: int,
    stop: int,
    LEVELS: tl.constexpr,
    CHOICES: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One warp holds one row's tile under every choice of scales, `[LANES, COLUMNS]`, in its registers.

    Registers cannot be indexed, so each step rounds the whole tile, and a masked sum picks out its column.
    """
    row, batch = tl.program_id(0), tl.program_id(1).to(tl.int64)
    lanes, columns = tl.arange(0, LANES)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    inside = batch * width + tl.minimum(columns, stop - 1)
    group = batch * groups + tl.load(group_of + inside)
    scales = (group * CHOICES + tl.minimum(lanes, CHOICES - 1)) * rows + row
    step = tl.load(steps + scales)
    offset = 0.0 if offsets is None else tl.load(offsets + scales)
    zero = 0.0 if zeros is None else tl.load(zeros + scales)
    places = tl.broadcast_to(inside * rows + row, LANES, COLUMNS)
    weight, latent = tl.load(weights + places), tl.load(latents + places)

    cost = tl.zeros((LANES,), tl.float32)
    for column in range(start, stop):
        is_later = (columns > column) & (columns < stop)
        shares = tl.load(feedback + (batch * width + column) * width + columns, is_later, 0.0)
        nearest = _nearest(latent, step, offset, zero, LEVELS)
        if CHOICES > 1:
            gap = tl.sum(tl.where(columns == column, nearest - latent, 0.0), 1)
            cost += gap * gap * tl.load(costs + batch * width + column)
        latent += shares * tl.sum(tl.where(columns == column, weight - nearest, 0.0), 1)[:, None]

    best = tl.minimum(tl.argmin(cost, 0), CHOICES - 1)
    is_kept = (lanes == best) & (columns < stop)
    tl.store(latents + places, latent, is_kept)
    tl.store(errors + places, weight - _nearest(latent, step, offset, zero, LEVELS), is_kept)
    tl.store(chosen + group * rows + row, best, columns == start)
