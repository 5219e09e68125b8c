"""A model's scores on one text, with their standard errors.

Tokens of one chat or window are not independent, so errors are clustered by those, and two models are
compared by their paired differences (Miller, 2024, "Adding Error Bars to Evals").
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

_CLEAR_ERRORS = 2
_ROUNDING = 5e-5
"""Two ways of computing one model differ by less than this share."""


@dataclass(frozen=True)
class Scores:
    kl: float
    """Mean KL(reference || model) per token, in nats."""
    perplexity: float
    top1_agreement: float
    kl_error: float | None = None
    """One standard error, like the next two. A single chat or window gives none."""
    perplexity_error: float | None = None
    top1_agreement_error: float | None = None
    tokens: list[int] = field(default_factory=list)
    """How many tokens count in each chat or window."""
    losses: list[float] = field(default_factory=list)
    """The mean loss of each chat or window, in nats per token."""
    kls: list[float] = field(default_factory=list)
    """The mean KL of each chat or window."""

    @classmethod
    def from_sums(cls, tokens: np.ndarray, positions: np.ndarray, *sums: np.ndarray) -> "Scores":
        """By chat or window: the losses of so many tokens, and the KL and agreements of so many positions."""
        losses, kls, agreements = sums
        loss, loss_error = mean_and_error(losses, tokens)
        kl, kl_error = mean_and_error(kls, positions)
        agreement, agreement_error = mean_and_error(agreements, positions)
        perplexity = exp(loss)
        errors = (kl_error, loss_error and perplexity * loss_error, agreement_error)
        each = (tokens.astype(int), losses / tokens, kls / positions)
        return cls(kl, perplexity, agreement, *errors, *(column.tolist() for column in each))

    def means(self) -> dict[str, float]:
        return {"kl": self.kl, "perplexity": self.perplexity, "top1_agreement": self.top1_agreement}

    def change_from(self, before: "Scores") -> "Change":
        """The change in perplexity since `before`, which must be scores of the same tokens."""
        ratio, error = self.perplexity / before.perplexity, None
        if math.isfinite(ratio) and self.tokens and self.tokens == before.tokens:
            differences = np.subtract(self.losses, before.losses) * self.tokens
            _, error = mean_and_error(differences, self.tokens)
        return Change(ratio - 1, error and ratio * error)


@dataclass(frozen=True)
class Change:
    """A relative change in perplexity, with its standard error."""

    share: float
    error: float | None

    @property
    def is_within_error(self) -> bool:
        """Whether the change is within two standard errors of none, as the log of a ratio."""
        if abs(self.share) < _ROUNDING:
            return True
        if self.error is None or self.share <= -1:
            return False
        return abs(math.log1p(self.share)) <= _CLEAR_ERRORS * self.error / (1 + self.share)


def mean_and_error(totals: ArrayLike, counts: ArrayLike) -> tuple[float, float | None]:
    """The mean per token over clusters of tokens, and its standard error as a ratio estimator."""
    totals, counts = np.asarray(totals, float), np.asarray(counts, float)
    mean, clusters = float(totals.sum() / counts.sum()), len(counts)
    if clusters < 2 or not math.isfinite(mean):
        return mean, None
    spread = np.square(totals - mean * counts).sum() * clusters / (clusters - 1)
    return mean, float(math.sqrt(spread) / counts.sum())


def exp(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
