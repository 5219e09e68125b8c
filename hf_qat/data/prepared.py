"""The rows made from the user's data. They are cached on disk and mapped from there, whatever their size."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_qat.data.documents import Documents
from hf_qat.data.packing import Row
from hf_qat.data.rows import Pool, RowPlan
from hf_qat.data.scratch import writing
from hf_qat.data.shuffling import spool
from hf_qat.data.tally import Tally
from hf_qat.errors import QATError
from hf_qat.formats.cache_folder import cache_root, keep_private

_CACHE_VERSION = 1


@dataclass(frozen=True)
class Amount:
    rows: int
    tokens: int
    """Without padding."""
    learned: int
    """The tokens that have a loss."""
    digest: str
    """Of the tokens and their mask."""


@dataclass(frozen=True)
class Prepared:
    folder: Path
    tokens: Tensor
    """The training rows, then the held-out rows, which share no document with them."""
    mask: Tensor | None
    training: Amount
    held_out: Amount
    lengths: dict[int, int]
    """How many of the tokenized documents have each length."""
    is_all: bool
    """Whether the budget reached the end of the data."""
    tally: Tally


def prepare_rows(documents: Documents, tokenizer: PreTrainedTokenizerBase, plan: RowPlan) -> Prepared:
    folder = cache_root() / f"data-{_key(documents, tokenizer, plan)}"
    keep_private(folder)  # the first release left its entries open
    if not folder.is_dir():
        with writing(folder) as scratch:
            scratch.mkdir()
            _write(scratch, documents, tokenizer, plan)
    try:
        return _load(folder, plan.length)
    except (OSError, ValueError) as error:
        raise QATError(f"The cached rows in {folder} are damaged: delete that folder.") from error


def _write(folder: Path, documents: Documents, tokenizer: PreTrainedTokenizerBase, plan: RowPlan) -> None:
    with (
        spool(folder) as store,
        (folder / "tokens").open("wb") as tokens,
        (folder / "mask").open("wb") as mask,
    ):
        pool = Pool(documents, tokenizer, plan, store, folder)
        masks = mask if pool.has_masks else None
        amounts = [asdict(_write_rows(rows, tokens, masks)) for rows in (pool.training(), pool.held_out())]
    summary = {"amounts": amounts, "lengths": pool.lengths, "is_all": pool.is_all, "masked": pool.has_masks}
    text = json.dumps({**summary, "tally": asdict(documents.tally)})
    (folder / "summary.json").write_text(text, encoding="utf-8")


def _write_rows(rows: Iterable[Row], tokens: IO[bytes], masks: IO[bytes] | None) -> Amount:
    count = real = learned = 0
    digest = hashlib.sha256()
    for ids, mask, filled in rows:
        tokens.write(ids.astype("<i8").tobytes())
        if masks is not None:
            masks.write(mask.tobytes())
        digest.update(ids.tobytes() + mask.tobytes())
        count, real, learned = count + 1, real + filled, learned + int(mask[1:].sum())
    return Amount(count, real, learned, digest.hexdigest())


def _load(folder: Path, length: int) -> Prepared:
    summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
    training, held_out = (Amount(**amount) for amount in summary["amounts"])

    def mapped(name: str, dtype: str) -> Tensor:
        return torch.from_numpy(
            np.memmap(folder / name, dtype, "c", shape=(training.rows + held_out.rows, length))
        )

    tokens, mask = mapped("tokens", "<i8"), mapped("mask", "?") if summary["masked"] else None
    lengths = {int(size): count for size, count in summary["lengths"].items()}
    return Prepared(
        folder, tokens, mask, training, held_out, lengths, summary["is_all"], Tally(**summary["tally"])
    )


def _key(documents: Documents, tokenizer: PreTrainedTokenizerBase, plan: RowPlan) -> str:
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    described = (
        (_CACHE_VERSION, plan),
        (documents.name, documents.fingerprint(), documents.reading.reading_flags()),
        (type(tokenizer).__name__, rules, tokenizer.special_tokens_map, tokenizer.chat_template),
        (tokenizer("a b")["input_ids"], tokenizer.split_special_tokens),
    )
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]
