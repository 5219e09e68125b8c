"""Caches the sequences made from the user's data on disk, and maps them from there into memory."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_qat.data.documents import Documents
from hf_qat.data.pool import Pool, SequencePlan
from hf_qat.data.sequences import Sequences
from hf_qat.data.spool import spool
from hf_qat.data.tally import Tally
from hf_qat.data.teacher_cache import cache_key
from hf_qat.data.tokenizing import Tokenized
from hf_qat.errors import QATError
from hf_qat.serialization.cache import cache_entry, cache_root

_CACHE_VERSION = 3
_FILES = {"tokens": "<i4", "mask": "?", "bounds": "<i8"}


@dataclass(frozen=True)
class Amount:
    """The size of the training data, or of the held-out data."""

    sequences: int
    tokens: int
    learned: int
    """The tokens that have a loss."""
    texts: int
    """The sequences that hold plain text. Each of the others is an example, or a window of one."""
    longest: int
    digest: str
    """A digest of the tokens and their mask, which is part of a run's identity."""


@dataclass(frozen=True)
class Prepared:
    folder: Path
    sequences: Sequences
    """The training sequences, then the held-out sequences of text, then those of examples."""
    training: Amount
    held_out: Amount
    held_out_examples: list[Tokenized]
    """The held-out examples, whole even where `sequences` holds them in windows."""
    lengths: dict[int, int]
    """How many of the tokenized documents have each length."""
    is_all: bool
    """Whether the budget reached the end of the data."""
    size: int | None
    """How many documents the data has, if that is known."""
    left_over: int
    """The tokens that were read and are in no sequence."""
    tally: Tally


def prepare_sequences(
    documents: Documents, tokenizer: PreTrainedTokenizerBase, plan: SequencePlan
) -> Prepared:
    folder = cache_root() / f"data-{_key(documents, tokenizer, plan)}"
    if not folder.is_dir():
        with cache_entry(folder) as scratch:
            scratch.mkdir()
            _write(scratch, documents, tokenizer, plan)
    try:
        return _load(folder, plan.length)
    except (OSError, ValueError) as error:
        raise QATError(f"The cached sequences in {folder} are damaged: delete that folder.") from error


def _write(
    folder: Path, documents: Documents, tokenizer: PreTrainedTokenizerBase, plan: SequencePlan
) -> None:
    with spool(folder) as store, ExitStack() as opened:
        files = {name: opened.enter_context((folder / name).open("wb")) for name in _FILES}
        files["bounds"].write(np.zeros(1, _FILES["bounds"]).tobytes())
        pool = Pool(documents, tokenizer, plan, store, folder)
        examples = pool.held_out_examples()
        training = _write_sequences(pool.training(), files)
        held_out = _write_sequences(pool.held_out(), files)
    if not (training.sequences and held_out.sequences):
        raise _too_little(documents, pool, plan)
    summary = {
        "amounts": [asdict(training), asdict(held_out)],
        "examples": [(ids.tolist(), np.asarray(mask).tolist(), place) for ids, mask, place in examples],
        "lengths": pool.lengths,
        "extent": {"is_all": pool.is_all, "size": documents.size, "left_over": pool.left_over},
        "tally": asdict(documents.tally),
    }
    (folder / "summary.json").write_text(json.dumps(summary), encoding="utf-8")


def _write_sequences(sequences: Iterable[Tokenized], files: Mapping[str, IO[bytes]]) -> Amount:
    count = tokens = learned = texts = longest = 0
    digest, start = hashlib.sha256(), files["mask"].tell()
    for ids, given, _ in sequences:
        mask = np.ones(len(ids), bool) if given is None else given.copy()
        digest.update(ids.tobytes() + mask.tobytes())
        mask[0] = False
        count, tokens, learned = count + 1, tokens + len(ids), learned + int(mask.sum())
        texts, longest = texts + (given is None), max(longest, len(ids))
        for name, values in ("tokens", ids), ("mask", mask), ("bounds", start + tokens):
            files[name].write(np.asarray(values, _FILES[name]).tobytes())
    return Amount(count, tokens, learned, texts, longest, digest.hexdigest())


def _too_little(documents: Documents, pool: Pool, plan: SequencePlan) -> QATError:
    total = sum(size * count for size, count in pool.lengths.items())
    found = f"{documents.name} has {total} tokens in {pool.lengths.total()} document(s), too few"
    events = "".join(f" ({event})" for event in documents.tally.events())
    if plan.learns or pool.examples:
        return QATError(f"{found} to train on some and hold out others{events}: add data.")
    return QATError(
        f"{found} to fill one training sequence and one held-out sequence of {plan.length} from different "
        f"documents{events}: add text, change --max_length, or give no data so that the model writes its own."
    )


def _load(folder: Path, length: int) -> Prepared:
    summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
    training, held_out = (Amount(**amount) for amount in summary["amounts"])

    def mapped(name: str, size: int) -> Tensor:
        return torch.from_numpy(np.memmap(folder / name, _FILES[name], "c", shape=size))

    tokens, count = training.tokens + held_out.tokens, training.sequences + held_out.sequences
    examples = [
        Tokenized(np.array(ids, np.int32), np.array(mask), at) for ids, mask, at in summary["examples"]
    ]
    return Prepared(
        folder,
        Sequences(mapped("tokens", tokens), mapped("mask", tokens), mapped("bounds", count + 1), length),
        training,
        held_out,
        examples,
        {int(size): count for size, count in summary["lengths"].items()},
        **summary["extent"],
        tally=Tally(**summary["tally"]),
    )


def _key(documents: Documents, tokenizer: PreTrainedTokenizerBase, plan: SequencePlan) -> str:
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    described = (
        (_CACHE_VERSION, plan),
        (documents.name, documents.fingerprint(), documents.reading.reading_flags()),
        (type(tokenizer).__name__, rules, tokenizer.special_tokens_map, tokenizer.chat_template),
        (tokenizer("a b")["input_ids"], tokenizer.split_special_tokens),
    )
    return cache_key(described)
