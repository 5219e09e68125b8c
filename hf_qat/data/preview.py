"""Describes the rows of a run, for a person to check before it starts."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_qat.data.batching import Batches
from hf_qat.data.cache import Rows
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.overlap import RUN_TOKENS, overlap
from hf_qat.data.prepared import Amount, Prepared
from hf_qat.data.tokenizing import Tokenized

_SOURCES = 8
_ROWS = 3
_SPANS = 6
_CHARACTERS = 240


def describe_documents(prepared: Prepared) -> Iterator[str]:
    tally = prepared.tally
    for name, facts in islice(tally.sources.items(), _SOURCES):
        yield f"{name}: {', '.join(facts)}"
    if len(tally.sources) > _SOURCES:
        yield f"... and {len(tally.sources) - _SOURCES:,} more files"
    sizes = sorted(prepared.lengths)
    totals = np.cumsum([prepared.lengths[size] for size in sizes])
    median, long = (sizes[np.searchsorted(totals, share * totals[-1])] for share in (0.5, 0.95))
    whole = "" if prepared.size is None else f" from {prepared.size:,}"
    extent = "all that are usable" if prepared.is_all else f"drawn at random{whole}, as the budget needs"
    yield f"Documents: {totals[-1]:,} ({extent})"
    yield f"Tokens in a document: least {sizes[0]:,}, median {median:,}, 95% {long:,}, most {sizes[-1]:,}"
    yield from tally.harmless()
    yield "Dropped or cut:" + ("" if tally.losses() else " nothing")
    yield from (f"  {event}" for event in tally.losses())
    length = prepared.rows.length
    yield f"Training: {_amount(prepared.training, length, 'with a loss')}"
    yield f"Held out: {_amount(prepared.held_out, length, 'scored')}"
    if prepared.left_over:
        yield f"Left over: {prepared.left_over:,} tokens that do not fill a row, or are beyond the budget"
    yield f"Cached in {prepared.folder}"


def _amount(amount: Amount, length: int, counted: str) -> str:
    texts = f"{amount.texts:,} rows of {'up to ' * (amount.tokens != amount.rows * length)}{length:,}"
    if amount.texts == amount.rows:
        return f"{texts}, with {amount.tokens:,} tokens"
    examples = f"{amount.rows - amount.texts:,} rows of one example each"
    rows = f"{examples} and {texts} of text" if amount.texts else examples
    tokens = f"{amount.tokens:,} tokens ({amount.learned:,} {counted})"
    return f"{rows}, with {tokens}; the longest has {amount.longest:,}"


def describe_batches(batches: Batches) -> Iterator[str]:
    padding = 1 - len(batches.rows.tokens) / batches.positions
    yield f"Batches in an epoch: {len(batches):,}" + f", of which {padding:.1%} is padding" * (padding > 0)


def describe_overlap(label: str, training: Rows, scored: Iterable[Tokenized]) -> Iterator[str]:
    if (share := overlap(training.tokens.numpy(), scored)) is not None:
        yield f"Overlap: {share:.1%} of the {RUN_TOKENS}-token runs in {label} are in the training rows too"


def describe_rows(rows: Rows, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    for index in range(min(_ROWS, len(rows))):
        yield f"\nRow {index + 1}"
        tokens, mask = rows[index]["input_ids"], (rows[index]["labels"] != IGNORED_LABEL).tolist()
        spans = [(is_learned, len(list(run))) for is_learned, run in groupby(mask)]
        start = 0
        for is_learned, size in spans[:_SPANS]:
            text = tokenizer.decode(tokens[start : start + size], clean_up_tokenization_spaces=False)
            yield f"  {'loss' if is_learned else 'no loss':7} {size:5}  {_shortened(text)}"
            start += size
        if start < len(tokens):
            yield f"  ... and {len(tokens) - start:,} more tokens"


def _shortened(text: str) -> str:
    """Both ends are kept, because a mask goes wrong at its edges."""
    half = _CHARACTERS // 2
    return repr(text) if len(text) <= _CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"
