"""Perplexity, KL and top-1 agreement against a float model, in fp32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.kernels.device import computing_in
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.log import progress

WINDOWS = 16
WINDOW_LENGTH = 512


@dataclass(frozen=True)
class Scores:
    kl: float
    """Mean KL(reference || model) per token, in nats."""
    perplexity: float
    top1_agreement: float


class Reference:
    """What the float model makes of some rows. It keeps features, not logits, and outlives the model."""

    def __init__(self, model: PreTrainedModel, rows: Tensor) -> None:
        self.rows = rows
        self._features, self.head = _run(model, rows, "Running the float model")

    def own_scores(self) -> Scores:
        return self._compare(self._features, self.head)

    def score(self, model: PreTrainedModel, label: str = "Scoring") -> Scores:
        return self._compare(*_run(model, self.rows, label))

    @torch.no_grad()
    def _compare(self, features: Tensor, head: Head) -> Scores:
        kl = loss = agreed = 0.0
        # A row's last position has no next token to be scored on.
        targets = self.rows.roll(-1, 1).index_fill(1, torch.tensor([self.rows.shape[1] - 1]), -100).flatten()
        size = head.tokens_per_chunk(features)
        chunks = zip(self._features.split(size), features.split(size), targets.split(size), strict=True)
        for theirs, ours, target in chunks:
            actual = head.logits(ours).log_softmax(-1)
            expected = actual if head is self.head else self.head.logits(theirs).log_softmax(-1)
            require_same_classes(expected.shape[-1], actual.shape[-1])
            loss += float(torch.nn.functional.nll_loss(actual, target.to(actual.device), reduction="sum"))
            agreed += float((actual.max(-1).indices == expected.max(-1).indices).sum())
            kl += float((expected - actual).mul_(expected.exp()).sum())
        mean_loss = loss / (self.rows.numel() - len(self.rows))
        perplexity = math.inf if mean_loss > 700 else math.exp(mean_loss)
        return Scores(kl / len(features), perplexity, agreed / len(features))


def require_same_classes(teacher: int, student: int) -> None:
    if teacher != student:
        raise QATError(
            f"The float model has {teacher} output classes and the quantized one {student}: "
            "use a teacher or reference with the same vocabulary."
        )


def context_limit(config: object) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


@torch.no_grad()
def _run(model: PreTrainedModel, rows: Tensor, label: str) -> tuple[Tensor, Head]:
    model.eval()
    split, parts = HeadSplit(model), []
    with computing_in(torch.float32, model.device):
        for batch in progress(rows.split(max(1, 1024 // rows.shape[1])), label, "batch"):
            features, head = split.run(model, {"input_ids": batch.to(model.device), "use_cache": False})
            parts.append(features.flatten(0, 1))
    return torch.cat(parts), head
