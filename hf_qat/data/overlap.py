"""How much of the text that a model is scored on it has been trained on."""

from collections.abc import Iterable

import numpy as np

from hf_qat.data.tokenizing import Tokenized

RUN_TOKENS = 16
_TOKENS_AT_ONCE = 1 << 20
_MULTIPLIER = 0x9E3779B97F4A7C15


def overlap(training: np.ndarray, scored: Iterable[Tokenized]) -> float | None:
    """The share of scored tokens that end a run of `RUN_TOKENS` which the training tokens have too."""
    runs = [_hashes(ids)[... if mask is None else mask[RUN_TOKENS - 1 :]] for ids, mask, _ in scored]
    if not any(map(len, runs)):
        return None
    distinct, counts = np.unique(np.concatenate(runs), return_counts=True)
    seen = np.zeros(len(distinct), bool)
    for start in range(0, len(training), _TOKENS_AT_ONCE):
        theirs = _hashes(training[start : start + _TOKENS_AT_ONCE + RUN_TOKENS - 1])
        nearest = np.searchsorted(distinct, theirs).clip(max=len(distinct) - 1)
        seen[nearest[distinct[nearest] == theirs]] = True
    return float(counts[seen].sum() / counts.sum())


def _hashes(tokens: np.ndarray) -> np.ndarray:
    """One for each run, made by joining runs of half its length."""
    hashes, size = tokens.astype(np.uint64), 1
    while size < RUN_TOKENS:
        hashes = hashes[:-size] * np.uint64(pow(_MULTIPLIER, size, 1 << 64)) + hashes[size:]
        size *= 2
    return hashes
