"""Builds kernels when they are first run. Where one cannot be built, its plain reference runs instead."""

import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_qat.errors import first_line
from hf_qat.integrations.private_names import compile_error, specializing
from hf_qat.kernels.device import computing_in
from hf_qat.log import logger

FUSING_DEVICES = {"cpu", "cuda"}
"""The device types to compile for. One is removed when compiling for it has failed."""
SMALLEST_FUSED = 1 << 16
"""A weight below this size stays in the cache between passes, and is not worth a compilation."""
_MOST_VARIANTS = 64
"""A kernel is compiled anew for each grid, dtype and memory order, and torch would stop at eight."""
_CPP_FLAGS: tuple[str, ...] = (
    "-std=c++17",
    "-O3",
    "-march=native",
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-fPIC",
)
_CPP_FLAGS += ("-mprefer-vector-width=512",) * (platform.machine() == "x86_64")
_THREADS = "-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"
"""Apple's compiler comes without OpenMP's library."""


def run_fused(kernel: Callable[..., Any], first: Tensor, *others: Any, **named: Any) -> Any:
    """Runs a plain function as the one kernel that `torch.compile` makes of it."""
    with computing_in(torch.float32, first.device):
        if first.device.type in FUSING_DEVICES:
            try:
                with specializing(_MOST_VARIANTS):  # a grid's levels must be constants in the kernel
                    return _compiled(kernel)(first, *others, **named)
            except compile_error() as error:
                _give_up(first.device, error)
        return kernel(first, *others, **named)


def run_kernel(
    device: torch.device, kernels: Mapping[str, Callable[..., Any]], plain: Callable[..., Any], *args: Any
) -> Any:
    """Runs the one of `kernels` that was written for this type of device, or else `plain`."""
    if device.type in kernels and device.type in FUSING_DEVICES:
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton takes the current one
                return kernels[device.type](*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton raises every kind for a missing compiler, header or driver
            _give_up(device, error)
    return plain(*args)


@cache
def cpp_library(source: Path, macros: tuple[str, ...] = ()) -> ctypes.CDLL:
    """Compiles a file for this very processor. That takes under a second, so nothing is kept on disk."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        compiler, library = os.environ.get("CXX", "c++"), str(Path(folder, "kernel.so"))
        try:
            words = [
                compiler,
                *_CPP_FLAGS,
                *(f"-D{each}" for each in macros),
                _THREADS,
                "-shared",
                str(source),
                "-o",
                library,
            ]
            subprocess.run(words, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RuntimeError(f"The C++ compiler {compiler} is missing or fails: set CXX to one.") from error
        return ctypes.CDLL(library)


def address(tensor: Tensor | None) -> ctypes.c_void_p:
    """A tensor as an argument of a `cpp_library`'s function."""
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def _give_up(device: torch.device, error: Exception) -> None:
    FUSING_DEVICES.discard(device.type)
    logger.warning(
        "The fused kernels cannot be compiled, so the work is slower, with the same codes. %s",
        first_line(error),
    )


@cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    # Triton's usual division is approximate, which would change codes.
    options: dict[str, Any] = {"eager_numerics.division_rounding": True}
    return torch.compile(kernel, dynamic=True, options=options)
