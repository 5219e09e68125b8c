"""The table of stages. Each is imported only in its own process, so that it cannot break the others."""

from typing import NamedTuple

SIDE_BY_SIDE_SECONDS = 210


class Stage(NamedTuple):
    function: str
    """`module:name` of a function that takes a `Bench` and `arguments`, and returns `Checks`."""
    arguments: tuple[str, ...] = ()
    seconds: float = SIDE_BY_SIDE_SECONDS
    """After this long its process is killed."""
    is_timed: bool = False
    """Timed stages run last, one at a time. The others run side by side."""
    is_default: bool = True
    """Otherwise it runs only if `--only` names it."""


_MODES = ("full", "lora", "scales")
STAGES = {
    "fused-kernels": Stage(f"{__name__}.fused:checks"),
    "rounding-kernel": Stage(f"{__name__}.rounding:checks"),
    "experts": Stage(f"{__name__}.experts:checks"),
    "packed-kernels": Stage(f"{__name__}.packed:checks", ("int",)),
    "packed-grids": Stage(f"{__name__}.packed:checks", ("named",)),
    "calibration": Stage(f"{__name__}.calibration:checks"),
    **{f"train-{mode}": Stage(f"{__name__}.training:checks", (mode,)) for mode in _MODES},
    "resuming": Stage(f"{__name__}.resuming:checks"),
    "loading": Stage(f"{__name__}.loading:checks"),
    "recipe": Stage(f"{__name__}.recipe:distillation"),
    "recipe-options": Stage(f"{__name__}.recipe:options"),
    "streaming": Stage(f"{__name__}.recipe:streamed"),
    "memory-1.3b": Stage(f"{__name__}.memory:peak", ("1.3B", "4", "full")),
    "memory-8b": Stage(f"{__name__}.memory:peak", ("8B", "3", "lora")),
    "memory-experts": Stage(f"{__name__}.memory:peak", ("30B-A3B", "2", "lora")),
    "step-time": Stage(f"{__name__}.speed:step", seconds=90, is_timed=True),
    "calibration-time": Stage(f"{__name__}.speed:block", seconds=80, is_timed=True),
    "decoding-time": Stage(f"{__name__}.speed:decoding", seconds=75, is_timed=True),
    "recipe-8b": Stage(f"{__name__}.memory:whole", seconds=900, is_timed=True, is_default=False),
}
