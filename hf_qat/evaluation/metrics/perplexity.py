"""Perplexity of labelled batches, or of a whole text in overlapping windows."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.errors import QATError
from hf_qat.evaluation.metrics.base import TokenMean
from hf_qat.evaluation.scoring import next_tokens, run_to_head
from hf_qat.evaluation.windows import strided_windows


class Perplexity(TokenMean):
    """exp of the mean loss per token. Predictions are logits, and references are labels, -100 to skip.

    Labels line up with the inputs, as in `Trainer`. Pass `shift=False` if they line up with the logits.
    """

    key = "perplexity"

    def add_text(self, model: PreTrainedModel, tokens: Any, max_length: int, stride: int) -> None:
        """Scores every token but the first once, in windows of `max_length` that start `stride` apart."""
        rows, mask = strided_windows(torch.as_tensor(tokens).flatten(), max_length, stride)
        targets = next_tokens(rows, mask)
        counted = targets != IGNORED_LABEL
        features, head = run_to_head(model, rows, counted, "Scoring")
        size = head.tokens_per_chunk(features)
        for part, labels in zip(features.split(size), targets[counted].split(size), strict=True):
            self.add_batch(predictions=head.logits(part), references=labels, shift=False)

    def _aligned(
        self, logits: Tensor, references: Tensor, counted: Tensor, shift: bool = True
    ) -> tuple[Tensor, Tensor]:
        if references.shape != logits.shape[:-1] or references.is_floating_point():
            raise QATError(f"perplexity needs labels: give token ids shaped {list(logits.shape[:-1])}.")
        labels = next_tokens(references, counted) if shift else references.where(counted, IGNORED_LABEL)
        return labels.long(), labels != IGNORED_LABEL

    def _per_token(self, logits: Tensor, references: Tensor) -> Tensor:
        return F.cross_entropy(logits, references, ignore_index=IGNORED_LABEL, reduction="none")

    def _from_mean(self, mean: float) -> float:
        return math.inf if mean > 700 else math.exp(mean)
