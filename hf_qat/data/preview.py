"""What `hf-qat data` prints about a run's data, for a person to check before the run starts."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_qat.data.batching import Batches
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.prepared import Amount, Prepared
from hf_qat.data.sequences import Sequences
from hf_qat.data.tokenizing import Tokenized

_SHOWN_SOURCES = 8
_SHOWN_SEQUENCES = 3
_SHOWN_SPANS = 6
_SHOWN_CHARACTERS = 240
_NGRAM = 16
_TOKENS_AT_ONCE = 1 << 20
_MULTIPLIER = 0x9E3779B97F4A7C15


def describe_documents(prepared: Prepared) -> Iterator[str]:
    tally = prepared.tally
    for name, facts in islice(tally.sources.items(), _SHOWN_SOURCES):
        yield f"{name}: {', '.join(facts)}"
    if len(tally.sources) > _SHOWN_SOURCES:
        yield f"... and {len(tally.sources) - _SHOWN_SOURCES:,} more files"
    sizes = sorted(prepared.lengths)
    totals = np.cumsum([prepared.lengths[size] for size in sizes])
    median, long = (sizes[np.searchsorted(totals, part * totals[-1])] for part in (0.5, 0.95))
    whole = "" if prepared.size is None else f" from {prepared.size:,}"
    extent = "all that are usable" if prepared.is_all else f"drawn at random{whole}, as the budget needs"
    yield f"Documents: {totals[-1]:,} ({extent})"
    yield f"Tokens in a document: least {sizes[0]:,}, median {median:,}, 95% {long:,}, most {sizes[-1]:,}"
    yield from tally.harmless()
    yield "Dropped or cut:" + ("" if tally.losses() else " nothing")
    yield from (f"  {event}" for event in tally.losses())
    length = prepared.sequences.length
    yield f"Training: {_amount(prepared.training, length, 'with a loss')}"
    yield f"Held out: {_amount(prepared.held_out, length, 'scored')}"
    if prepared.left_over:
        yield f"Left over: {prepared.left_over:,} tokens that fill no sequence, or are beyond the budget"
    yield f"Cached in {prepared.folder}"


def _amount(amount: Amount, length: int, counted: str) -> str:
    texts = (
        f"{amount.texts:,} sequences of {'up to ' * (amount.tokens != amount.sequences * length)}{length:,}"
    )
    if amount.texts == amount.sequences:
        return f"{texts}, with {amount.tokens:,} tokens"
    examples = f"{amount.sequences - amount.texts:,} sequences of one example each"
    sequences = f"{examples} and {texts} of text" if amount.texts else examples
    tokens = f"{amount.tokens:,} tokens ({amount.learned:,} {counted})"
    return f"{sequences}, with {tokens}; the longest has {amount.longest:,}"


def describe_batches(batches: Batches) -> Iterator[str]:
    padding = 1 - len(batches.sequences.tokens) / batches.positions
    yield f"Batches in an epoch: {len(batches):,}" + f", of which {padding:.1%} is padding" * (padding > 0)


def describe_overlap(label: str, training: Sequences, scored: Iterable[Tokenized]) -> Iterator[str]:
    if (fraction := overlap(training.tokens.numpy(), scored)) is not None:
        yield f"Overlap: {fraction:.1%} of the {_NGRAM}-grams in {label} are in the training sequences too"


def describe_sequences(sequences: Sequences, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    for index in range(min(_SHOWN_SEQUENCES, len(sequences))):
        yield f"\nSequence {index + 1}"
        tokens, mask = sequences[index]["input_ids"], (sequences[index]["labels"] != IGNORED_LABEL).tolist()
        spans = [(is_learned, len(list(run))) for is_learned, run in groupby(mask)]
        start = 0
        for is_learned, size in spans[:_SHOWN_SPANS]:
            text = tokenizer.decode(tokens[start : start + size], clean_up_tokenization_spaces=False)
            yield f"  {'loss' if is_learned else 'no loss':7} {size:5}  {_shortened(text)}"
            start += size
        if start < len(tokens):
            yield f"  ... and {len(tokens) - start:,} more tokens"


def _shortened(text: str) -> str:
    """Cuts out the middle of a long text, because a mask goes wrong at its edges."""
    half = _SHOWN_CHARACTERS // 2
    return repr(text) if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"


def overlap(training: np.ndarray, scored: Iterable[Tokenized]) -> float | None:
    """The fraction of scored tokens that end an n-gram which the training tokens have too."""
    ngrams = [_hashes(ids)[... if mask is None else mask[_NGRAM - 1 :]] for ids, mask, _ in scored]
    if not any(map(len, ngrams)):
        return None
    distinct, counts = np.unique(np.concatenate(ngrams), return_counts=True)
    seen = np.zeros(len(distinct), bool)
    for start in range(0, len(training), _TOKENS_AT_ONCE):
        theirs = _hashes(training[start : start + _TOKENS_AT_ONCE + _NGRAM - 1])
        nearest = np.searchsorted(distinct, theirs).clip(max=len(distinct) - 1)
        seen[nearest[distinct[nearest] == theirs]] = True
    return float(counts[seen].sum() / counts.sum())


def _hashes(tokens: np.ndarray) -> np.ndarray:
    """A polynomial hash of each n-gram, made by joining the hashes of its halves."""
    hashes, size = tokens.astype(np.uint64), 1
    while size < _NGRAM:
        hashes = hashes[:-size] * np.uint64(pow(_MULTIPLIER, size, 1 << 64)) + hashes[size:]
        size *= 2
    return hashes
