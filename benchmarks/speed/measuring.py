"""Measures time and peak memory."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from hf_qat.kernels.device import default_device

Value = TypeVar("Value")
DEVICE = default_device()


class Figure(NamedTuple):
    measure: str
    value: str


def seconds_each(
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    warm_up: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The median time of each run. They take turns, so that a drift of the machine reaches all of them."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(warm_up + rounds):
        for name, run in runs.items():
            start = clock()
            run()
            if DEVICE.type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(clock() - start)
    return {name: statistics.median(each[warm_up:]) for name, each in times.items()}


def in_fresh_process(function: Callable[..., Value], *arguments: Any) -> Value:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def held_bytes() -> int:
    return torch.cuda.memory_reserved() if DEVICE.type == "cuda" else psutil.Process().memory_info().rss


def peak_bytes(device: torch.device = DEVICE) -> int:
    """On a CPU, the process's highest resident size, mapped files included."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's size.
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))
