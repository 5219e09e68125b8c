"""How much of the text that a model is scored on it has been trained on."""

import numpy as np
from torch import Tensor

RUN_TOKENS = 16
_TOKENS_AT_ONCE = 1 << 20
_MULTIPLIER = 0x9E3779B97F4A7C15


def overlap(training: Tensor, scored: Tensor, mask: Tensor | None = None) -> float | None:
    """The share of scored tokens that end a run of `RUN_TOKENS` which a training row has too."""
    if min(training.shape[1], scored.shape[1]) < RUN_TOKENS:
        return None
    runs = _hashes(scored)
    runs = runs.flatten() if mask is None else runs[mask[:, RUN_TOKENS - 1 :].numpy()]
    if not runs.size:
        return None
    distinct, counts = np.unique(runs, return_counts=True)
    seen = np.zeros(len(distinct), bool)
    for rows in training.split(max(1, _TOKENS_AT_ONCE // training.shape[1])):
        theirs = _hashes(rows).flatten()
        nearest = np.searchsorted(distinct, theirs).clip(max=len(distinct) - 1)
        seen[nearest[distinct[nearest] == theirs]] = True
    return float(counts[seen].sum() / counts.sum())


def _hashes(rows: Tensor) -> np.ndarray:
    """One for each run, made by joining runs of half its length."""
    hashes, size = rows.numpy().astype(np.uint64), 1
    while size < RUN_TOKENS:
        hashes = hashes[:, :-size] * np.uint64(pow(_MULTIPLIER, size, 1 << 64)) + hashes[:, size:]
        size *= 2
    return hashes
