"""The geometry of the report's charts. The template draws them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 54, 312, 10, 140
_MOST_POINTS = 200
_SERIES = {
    "loss": ("Training loss", "Falls while the model learns."),
    "eval_loss": ("Held-out loss", "On text that is never trained on."),
    "learning_rate": ("Learning rate", "Of the latent weights."),
    "grad_norm": ("Gradient norm", "Before clipping."),
    "qat/snr_db": ("Signal to noise, dB", "The weights against their rounding error."),
    "qat/clipped_share": ("Clipped weights", "They lie beyond their grid."),
    "qat/code_use": ("Code use", "100% would be every code equally often."),
    "qat/flipping_share": ("Flipping codes", "In each step."),
    "qat/changed_share": ("Changed codes", "Since training began."),
    "qat/scale_drift": ("Scale drift", "From the calibrated scales."),
}
_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Curve:
    title: str
    note: str
    last: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Cell:
    name: str
    error: float
    shade: float
    """From 0 for the smallest error to 1 for the largest."""


def curves(log_history: Sequence[Mapping[str, Any]]) -> list[Curve]:
    found = []
    for key, (title, note) in _SERIES.items():
        logged = [(entry.get("step"), entry.get(key)) for entry in log_history]
        points: list[Any] = [
            p for p in logged if all(isinstance(v, int | float) and math.isfinite(v) for v in p)
        ]
        if points:
            found.append(_curve(title, note, points, is_share=key.startswith("qat/") and key != "qat/snr_db"))
    return found


def error_map(errors: Mapping[str, float]) -> dict[str, dict[str, list[Cell | None]]]:
    """By stack of blocks, then by kind of layer, a cell for each block. Other layers are under ""."""
    finite = [error for error in errors.values() if math.isfinite(error)]
    low, high = min(finite, default=0), max(finite, default=0)
    stacks: dict[str, dict[str, dict[int, Cell]]] = defaultdict(lambda: defaultdict(dict))
    for name, error in errors.items():
        stack, block, kind = match.groups() if (match := _BLOCK.fullmatch(name)) else ("", "0", name)
        shade = (error - low) / (high - low or 1) if math.isfinite(error) else 1
        stacks[stack][kind][int(block)] = Cell(name, error, round(shade, 3))
    return {
        stack: {kind: [cells.get(block) for block in range(count)] for kind, cells in kinds.items()}
        for stack, kinds in sorted(stacks.items(), key=lambda item: not item[0])
        for count in [1 + max(map(max, kinds.values()))]
    }


def _curve(title: str, note: str, points: list[tuple[float, float]], is_share: bool) -> Curve:
    factor, unit = (100, "%") if is_share else (1, "")
    last, end = f"{points[-1][1] * factor:.3g}{unit}", max(1, *(step for step, _ in points))
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    means = [(fmean(step for step, _ in run), factor * fmean(value for _, value in run)) for run in runs]
    ticks = _ticks(min(value for _, value in means), max(value for _, value in means))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / end, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    x_ticks = [(x(0), "0"), (x(end), f"step {end:,.0f}")]
    y_ticks = [(y(tick), f"{tick:.4g}{unit}") for tick in ticks]
    return Curve(title, note, last, [(x(step), y(value)) for step, value in means], x_ticks, y_ticks)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range. A change of under 2% is not blown up to fill the chart."""
    span = max(high - low, 0.02 * abs(high)) or 1
    power = 10 ** math.floor(math.log10(span / 4))
    gap = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= span / 4)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(first + 1, math.ceil(high / gap)) + 1)]
