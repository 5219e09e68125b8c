"""Rows of tokens with the teacher's features, kept on disk so that neither is made or held twice."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.scratch import writing
from hf_qat.errors import QATError, first_line
from hf_qat.formats.cache_folder import cache_root, keep_private
from hf_qat.log import logger, progress

__all__ = ["TEACHER_FEATURES", "BatchMaker", "Rows", "cache_root", "cached_rows", "weights_digest"]
TEACHER_FEATURES = "teacher_features"
_CACHE_VERSION = 3


class BatchMaker(Protocol):
    def rows_at_once(self) -> int: ...

    def __call__(self, rows: Tensor, label: str) -> tuple[Tensor | None, Sequence[Tensor]]:
        """For the rows with these indices, whichever were made before: their tokens, if it writes them,
        and for each row the features that predict its tokens with a loss."""


@dataclass(frozen=True)
class _Features:
    files: list[Path]
    starts: list[int]
    """The first row of each file."""

    def of(self, row: int) -> Tensor:
        batch = bisect_right(self.starts, row) - 1
        row -= self.starts[batch]
        # Mapped anew each time: a map that stayed open would grow resident, and be copied to workers.
        with safe_open(self.files[batch], "pt") as file:
            start, end = file.get_slice("bounds")[row : row + 2].tolist()
            return file.get_slice("features")[start:end].clone()


@dataclass(frozen=True, eq=False)
class Rows:
    """Sequences of tokens that a model sees each on its own. They are stored end to end, without padding."""

    tokens: Tensor
    mask: Tensor
    """The tokens that have a loss. A row's first never has."""
    bounds: Tensor
    """Row i runs from `bounds[i]` up to `bounds[i + 1]`."""
    length: int
    """Of a full row of plain text. An example may be shorter or longer."""
    features: _Features | None = None
    first: int = 0
    """The place of the first row among those that have `features`."""

    @classmethod
    def full(cls, tokens: Tensor) -> "Rows":
        """From `[rows, length]` tokens of plain text."""
        count, length = tokens.shape
        mask = (torch.arange(length) > 0).repeat(count)
        return cls(tokens.flatten(), mask, torch.arange(count + 1) * length, length)

    def split_at(self, row: int) -> tuple["Rows", "Rows"]:
        cut = int(self.bounds[row])
        before = replace(self, tokens=self.tokens[:cut], mask=self.mask[:cut], bounds=self.bounds[: row + 1])
        after = replace(self, tokens=self.tokens[cut:], mask=self.mask[cut:], bounds=self.bounds[row:] - cut)
        return before, replace(after, first=self.first + row)

    @property
    def sizes(self) -> Tensor:
        return self.bounds.diff()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        span = slice(*self.bounds[index : index + 2].tolist())
        tokens = self.tokens[span].long()
        row = {"input_ids": tokens, "labels": tokens.where(self.mask[span], IGNORED_LABEL)}
        if self.features is not None:
            row[TEACHER_FEATURES] = self.features.of(self.first + index)
        return row


def cached_rows(
    key: str,
    given: Rows,
    maker: BatchMaker,
    share: tuple[int, int] = (0, 1),
    wait: Callable[[], object] = lambda: None,
) -> Rows:
    """Makes this process's share of the missing batches. `wait` returns when all processes have called it."""
    rows = len(given)
    rank, world = share
    folder = cache_root() / f"teacher-{_digest((_CACHE_VERSION, key, rows, world))}"
    keep_private(folder)  # the first release left its entries open
    # Free memory sets the size of a batch, and that its rounding, so the first run decides for later ones.
    plan = folder / "batches.txt"
    if rank == 0 and not plan.is_file():
        with writing(plan) as scratch:
            scratch.write_text(str(min(rows, -(-rows // (world * maker.rows_at_once())) * world)))
    wait()
    try:
        parts = torch.arange(rows).tensor_split(int(plan.read_text()))
    except (OSError, ValueError) as error:
        raise _unreadable(folder, error) from error
    files = [folder / f"{number}-of-{len(parts)}.safetensors" for number in range(1, len(parts) + 1)]

    mine = range(rank, len(parts), world)
    missing = [index for index in mine if not files[index].is_file()]
    if len(missing) < len(mine):
        logger.info("Reusing %d of %d batches in %s.", len(mine) - len(missing), len(mine), folder)
    for index in progress(missing, "Running the teacher", "batch", show=len(missing) > 1):
        _write(files[index], *maker(parts[index], f"{index + 1}/{len(parts)}"))
    wait()
    try:
        written = [tokens for tokens in map(_tokens, files) if tokens is not None]
    except (OSError, SafetensorError) as error:
        raise _unreadable(folder, error) from error
    features = _Features(files, [0, *accumulate(map(len, parts))])
    return replace(given, tokens=torch.cat(written) if written else given.tokens, features=features)


def weights_digest(model: PreTrainedModel) -> str:
    """By content, not by name: a folder may be trained again, and a Hub model updated."""
    digest = hashlib.sha256()
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def _write(path: Path, tokens: Tensor | None, features: Sequence[Tensor]) -> None:
    largest = torch.finfo(torch.float16).max
    tensors = {
        "features": torch.cat([each.float() for each in features]).clamp_(-largest, largest).half().cpu(),
        "bounds": torch.tensor([0, *accumulate(map(len, features))]),
    }
    with writing(path) as scratch:
        try:
            save_file(tensors if tokens is None else {**tensors, "tokens": tokens.flatten()}, scratch)
        except SafetensorError as error:  # its form of a full disk
            raise OSError(first_line(error)) from error


def _tokens(path: Path) -> Tensor | None:
    with safe_open(path, "pt") as file:
        return file.get_tensor("tokens").clone() if "tokens" in file.keys() else None  # noqa: SIM118


def _unreadable(folder: Path, error: Exception) -> QATError:
    return QATError(
        f"The cache in {folder} cannot be read ({first_line(error)}): delete that folder, and give all "
        "processes the same HF_QAT_CACHE."
    )
