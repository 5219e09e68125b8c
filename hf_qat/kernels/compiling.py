"""Runs a plain function as one fused kernel, or as it is where there is no compiler."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_qat.errors import first_line
from hf_qat.integrations.private_names import compile_error, specializing
from hf_qat.kernels.device import computing_in
from hf_qat.log import logger

FUSING_DEVICES = {"cpu", "cuda"}
"""The device types to compile for. One is removed when compiling for it has failed."""
_MOST_VARIANTS = 64
"""A kernel is compiled anew for each grid, dtype and memory order, and torch would stop at eight."""


def run_fused(kernel: Callable[..., Any], first: Tensor, *others: Any, **named: Any) -> Any:
    with computing_in(torch.float32, first.device):
        if first.device.type in FUSING_DEVICES:
            try:
                with specializing(_MOST_VARIANTS):  # a grid's levels must be constants in the kernel
                    return _compiled(kernel)(first, *others, **named)
            except compile_error() as error:
                FUSING_DEVICES.discard(first.device.type)
                logger.warning(
                    "The fused kernels cannot be compiled, so steps are slower, with the same codes. %s",
                    first_line(error),
                )
        return kernel(first, *others, **named)


@cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    # Triton's usual division is approximate, which would change codes.
    options: dict[str, Any] = {"eager_numerics.division_rounding": True}
    return torch.compile(kernel, dynamic=True, options=options)
