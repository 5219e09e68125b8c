"""Finds damage in a source's weight files before any long work rests on them."""

from collections.abc import Iterator
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from hf_qat.errors import QATError, first_line
from hf_qat.formats.folder import refuse_lfs_pointer
from hf_qat.formats.headers import Headers


def require_readable(files: list[Path]) -> None:
    """It reads only their headers."""
    for file in files:
        refuse_lfs_pointer(file)
        if file.suffix == ".safetensors":
            Headers([str(file)])
        else:
            _load_pickled(file)


def require_finite(files: list[Path]) -> None:
    require_readable(files)
    for file in files:
        for name, tensor in _tensors(file):
            # A single number may be a bound or a mask's value, and rightly infinite.
            if tensor.is_floating_point() and tensor.ndim and not tensor.float().isfinite().all():
                raise QATError(f"{file} holds NaN or infinity in {name}: use a sound copy of the model.")


def _tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    if file.suffix != ".safetensors":
        yield from _load_pickled(file).items()
        return
    with safe_open(file, framework="pt", backend="pread") as tensors:
        yield from ((name, tensors.get_tensor(name)) for name in tensors.keys())  # noqa: SIM118


def _load_pickled(file: Path) -> dict[str, Tensor]:
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
    except Exception as error:  # the zip reader and the unpickler have many kinds
        raise QATError(
            f"{file} cannot be read ({first_line(error)}): copy or download the model again."
        ) from error
