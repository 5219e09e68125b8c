"""What a stage is given, and what it gives back."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Figure(NamedTuple):
    measure: str
    value: float
    limit: float | None = None
    """The check fails above it. A figure without one is only reported."""


Check = Callable[[], Iterable[Figure]]
Checks = dict[str, Check]


@dataclass(frozen=True)
class Bench:
    device: torch.device
    folder: Path
    is_tiny: bool
    """Whether to take the smallest sizes that run, for a CPU's sake."""

    @classmethod
    def on(cls, device: str, folder: Path) -> "Bench":
        return cls(torch.device("cuda", 0) if device == "cuda" else CPU, folder, is_tiny=device == "cpu")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def autocast(self, precision: str) -> AbstractContextManager[object]:
        return nullcontext() if precision == "fp32" else torch.autocast(self.device.type, DTYPES[precision])


def as_reference() -> AbstractContextManager[object]:
    """Inside, the fused kernels run as the plain functions that they are compiled from."""
    return torch.compiler.set_stance("force_eager")
