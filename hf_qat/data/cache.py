"""Rows of tokens with the teacher's features, kept on disk so that neither is made or held twice."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedModel

from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.scratch import writing
from hf_qat.errors import QATError, first_line
from hf_qat.formats.cache_folder import cache_root, keep_private
from hf_qat.log import logger, progress

__all__ = ["TEACHER_FEATURES", "BatchMaker", "Rows", "cache_root", "cached_rows", "weights_digest"]
TEACHER_FEATURES = "teacher_features"
_CACHE_VERSION = 2


class BatchMaker(Protocol):
    def rows_at_once(self) -> int: ...

    def __call__(self, rows: Tensor, label: str) -> tuple[Tensor, Tensor]:
        """The tokens and features of the rows with these indices, whichever were made before."""


@dataclass(frozen=True)
class _Batches:
    files: list[Path]
    starts: list[int]

    def features(self, row: int) -> Tensor:
        batch = bisect_right(self.starts, row) - 1
        # Mapped anew each time: a map that stayed open would grow resident, and be copied to workers.
        with safe_open(self.files[batch], "pt") as file:
            return file.get_slice("features")[row - self.starts[batch]].clone()


class Rows(Dataset[dict[str, Tensor]]):
    """Full rows of tokens for a `Trainer`. A `mask` marks the tokens that are learned, where not all are."""

    def __init__(
        self, tokens: Tensor, mask: Tensor | None = None, batches: _Batches | None = None, first: int = 0
    ) -> None:
        self.tokens, self.mask = tokens, mask
        self._batches, self._first = batches, first

    def split_at(self, row: int) -> tuple["Rows", "Rows"]:
        masks = (None, None) if self.mask is None else (self.mask[:row], self.mask[row:])
        return (
            Rows(self.tokens[:row], masks[0], self._batches, self._first),
            Rows(self.tokens[row:], masks[1], self._batches, self._first + row),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tokens = self.tokens[index]
        labels = tokens if self.mask is None else tokens.where(self.mask[index], IGNORED_LABEL)
        row = {"input_ids": tokens, "labels": labels}
        if self._batches is not None:
            row[TEACHER_FEATURES] = self._batches.features(self._first + index % len(self))
        return row


def cached_rows(
    key: str,
    rows: int,
    maker: BatchMaker,
    share: tuple[int, int] = (0, 1),
    wait: Callable[[], object] = lambda: None,
) -> Rows:
    """Makes this process's share of the missing batches. `wait` returns when all processes have called it."""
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
        tokens = torch.cat([_tokens(file) for file in files])
    except (OSError, SafetensorError) as error:
        raise _unreadable(folder, error) from error
    return Rows(tokens, None, _Batches(files, [0, *accumulate(map(len, parts))]))


def weights_digest(model: PreTrainedModel) -> str:
    """By content, not by name: a folder may be trained again, and a Hub model updated."""
    digest = hashlib.sha256()
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def _write(path: Path, tokens: Tensor, features: Tensor) -> None:
    largest = torch.finfo(torch.float16).max
    features = features.float().clamp(-largest, largest).half().cpu()
    with writing(path) as scratch:
        try:
            save_file({"tokens": tokens.contiguous(), "features": features.contiguous()}, scratch)
        except SafetensorError as error:  # its form of a full disk
            raise OSError(first_line(error)) from error


def _tokens(path: Path) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor("tokens").clone()


def _unreadable(folder: Path, error: Exception) -> QATError:
    return QATError(
        f"The cache in {folder} cannot be read ({first_line(error)}): delete that folder, and give all "
        "processes the same HF_QAT_CACHE."
    )
