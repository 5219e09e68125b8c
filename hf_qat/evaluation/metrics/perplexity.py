"""Perplexity of labelled batches, or of a whole text in overlapping windows."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.errors import QATError
from hf_qat.evaluation.metrics.base import TokenMean
from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scores import exp
from hf_qat.evaluation.scoring import Reference, next_tokens, token_loss
from hf_qat.evaluation.text_windows import StridedWindows


class Perplexity(TokenMean):
    """exp of the mean loss per token. Predictions are logits, and references are labels, -100 to skip.

    Labels line up with the inputs, as in `Trainer`. Pass `shift=False` if they line up with the logits.
    """

    key = "perplexity"

    def add_text(self, model: PreTrainedModel, tokens: Any, max_length: int, stride: int) -> None:
        """Scores every token but the first once, in windows of `max_length` that start `stride` apart.

        If the tokens open with the model's BOS, so does every window.
        """
        ids = torch.as_tensor(tokens).flatten().cpu().numpy()
        bos = getattr(model.config.get_text_config(), "bos_token_id", None)
        windows = StridedWindows(ids, max_length, stride, bos if ids[:1].tolist() == [bos] else None)
        (scores,) = Reference(model, [Scored("", "", windows)], holds_model=True).own_scores()
        self._store(math.log(scores.perplexity) * sum(scores.tokens), sum(scores.tokens))

    def _aligned(
        self, logits: Tensor, references: Tensor, counted: Tensor, shift: bool = True
    ) -> tuple[Tensor, Tensor]:
        if references.shape != logits.shape[:-1] or references.is_floating_point():
            raise QATError(f"perplexity needs labels: give token ids shaped {list(logits.shape[:-1])}.")
        labels = next_tokens(references, counted) if shift else references.where(counted, IGNORED_LABEL)
        return labels.long(), labels != IGNORED_LABEL

    def _per_token(self, logits: Tensor, references: Tensor) -> Tensor:
        return token_loss(logits, references)

    def _from_mean(self, mean: float) -> float:
        return exp(mean)
