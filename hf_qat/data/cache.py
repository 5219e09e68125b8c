"""Rows of tokens with the teacher's features, kept on disk so that neither is made or held twice."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from huggingface_hub.constants import HF_HOME
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.log import logger

TEACHER_FEATURES = "teacher_features"
_CACHE_VERSION = 1


class Rows(Dataset[dict[str, Tensor]]):
    """Full rows of tokens for a `Trainer`, with the teacher's features if `folder` holds them."""

    def __init__(self, tokens: Tensor, folder: Path | None = None, first: int = 0) -> None:
        self.tokens = tokens
        self.folder = folder
        self._first = first

    def split_at(self, row: int) -> tuple["Rows", "Rows"]:
        later = Rows(self.tokens[row:], self.folder, self._first + row)
        return Rows(self.tokens[:row], self.folder, self._first), later

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = {"input_ids": self.tokens[index], "labels": self.tokens[index]}
        if self.folder is not None:
            # Mapped anew each time: a map that stayed open would grow resident, and be copied to workers.
            features = np.load(self.folder / "features.npy", mmap_mode="r")[self._first + index]
            row[TEACHER_FEATURES] = torch.from_numpy(np.array(features))
        return row


def cache_root() -> Path:
    return Path(os.environ.get("HF_QAT_CACHE") or Path(HF_HOME, "hf_qat"))


def cached_rows(
    teacher: PreTrainedModel, given: Tensor, variant: str, make: Callable[[], Iterable[tuple[Tensor, Tensor]]]
) -> Rows:
    """The batches of (tokens, features) that `make` derives from the teacher and the `given` tokens."""
    folder = cache_root() / _key(teacher, given, variant)
    if folder.is_dir():
        logger.info("Reusing the text and teacher outputs in %s.", folder)
    else:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(prefix=".writing-", dir=folder.parent))
        except OSError as error:
            raise QATError(
                f"{folder.parent} cannot be written ({error.strerror}): set HF_QAT_CACHE."
            ) from error
        try:
            _write(scratch, len(given), make())
            if not folder.is_dir():  # another run may have been quicker
                scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return Rows(torch.from_numpy(np.load(folder / "tokens.npy")), folder)


def _write(folder: Path, rows: int, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
    largest = torch.finfo(torch.float16).max
    all_tokens: list[Tensor] = []
    with (folder / "features.npy").open("wb") as file:
        for tokens, features in batches:
            if not all_tokens:
                header = {"descr": "<f2", "fortran_order": False, "shape": (rows, *features.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            features.float().clamp(-largest, largest).half().cpu().numpy().tofile(file)
            all_tokens.append(tokens)
    np.save(folder / "tokens.npy", torch.cat(all_tokens).numpy())


def _key(teacher: PreTrainedModel, given: Tensor, variant: str) -> str:
    """By content, not by name: a folder may be trained again, and a Hub model updated."""
    described = (_CACHE_VERSION, variant, tuple(given.shape), teacher.config.to_json_string())
    digest = hashlib.sha256(repr(described).encode())
    for tensor in (given, *teacher.parameters()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
