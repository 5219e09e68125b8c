"""Describes the rows of a run, for a person to check before it starts."""

from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_qat.data.cache import Rows
from hf_qat.data.overlap import RUN_TOKENS, overlap
from hf_qat.data.prepared import Prepared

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
    extent = "all that are usable" if prepared.is_all else "as many as the budget needs, drawn at random"
    yield f"Documents: {totals[-1]:,} ({extent})"
    yield f"Tokens in a document: least {sizes[0]:,}, median {median:,}, 95% {long:,}, most {sizes[-1]:,}"
    yield "Dropped or cut:" + ("" if tally.counts else " nothing")
    yield from (f"  {event}" for event in tally.events())
    length = prepared.tokens.shape[1]
    for label, amount in ("Training", prepared.training), ("Held out", prepared.held_out):
        rows = f"{label}: {amount.rows:,} rows of {length:,}, with {amount.tokens:,} tokens"
        padding = amount.rows * length - amount.tokens
        masked = f" ({amount.learned:,} with a loss) and {padding:,} of padding"
        yield rows if prepared.mask is None else rows + masked
    unused = sum(size * count for size, count in prepared.lengths.items())
    if prepared.is_all and (unused := unused - prepared.training.tokens - prepared.held_out.tokens):
        yield f"Left over: {unused:,} tokens that do not fill a row, or are beyond the budget"
    yield f"Cached in {prepared.folder}"


def describe_overlap(label: str, training: Tensor, scored: Rows) -> Iterator[str]:
    if (share := overlap(training, scored.tokens, scored.mask)) is not None:
        yield f"Overlap: {share:.1%} of the {RUN_TOKENS}-token runs in {label} are in the training rows too"


def describe_rows(rows: Rows, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    for index, tokens in enumerate(rows.tokens[:_ROWS]):
        yield f"\nRow {index + 1}"
        mask = [True] * len(tokens) if rows.mask is None else rows.mask[index].tolist()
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
