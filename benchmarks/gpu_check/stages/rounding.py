"""The kernel of GPTQ's loop over columns, against its plain reference."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import Bench, Checks, Figure
from benchmarks.gpu_check.comparing import differing
from hf_qat.calibration.gptq import ErrorFeedback, round_weights, search_scales
from hf_qat.grids.grid import Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.kernels import compiling

_INTEGERS = [(4, 64), (2, 8, False), (3, 64, True, True), (8, -1)]
GRIDS: list[Grid] = [*(IntegerGrid(*fields) for fields in _INTEGERS), *NAMED_GRIDS.values()]  # type: ignore[arg-type]


def checks(bench: Bench) -> Checks:
    return {str(grid): partial(_rounded, bench, grid) for grid in GRIDS}


def example(
    grid: Grid, batch: int, rows: int, width: int, device: torch.device
) -> tuple[ErrorFeedback, Tensor]:
    """Weights with an outlier and a row of zeros, and Hessians in an order that suits the grid."""
    torch.manual_seed(0)
    weight, inputs = torch.randn(batch, rows, width), torch.randn(batch, width // 2, width)
    weight[:, 0, 0], weight[0, -1] = 40, 0
    hessians = (inputs.mT @ inputs + width * torch.eye(width) / 8).to(device)
    places = torch.arange(width, device=device)
    priorities = [places, -places] if grid.nearby_changes else [None, None]
    feedback = [ErrorFeedback.of(each, priorities[at % 2]) for at, each in enumerate(hessians)]
    return ErrorFeedback.stacked(feedback), weight.to(device)


def fit_and_round(
    grid: Grid, inputs: ErrorFeedback, weight: Tensor, shared: Tensor | None = None
) -> list[Tensor]:
    return round_weights(grid, inputs, weight, *search_scales(grid, inputs, weight, shared))


def _rounded(bench: Bench, grid: Grid) -> Iterator[Figure]:
    width = 256 if bench.is_tiny else 704 if grid.fits(704) else 768
    inputs, weight = example(grid, 2, 70, width, bench.device)
    actual = fit_and_round(grid, inputs, weight)
    with patch.object(compiling, "FUSING_DEVICES", set()):
        expected = fit_and_round(grid, inputs, weight)
    yield Figure("Values that differ", sum(map(differing, actual, expected)), 0)
