"""Perplexity, KL and top-1 agreement against a float model, in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.errors import QATError
from hf_qat.kernels.device import computing_in
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.log import progress

WINDOWS = 16
WINDOW_LENGTH = 512
_CONTEXT_NAMES = (
    *("max_position_embeddings", "max_seq_len", "max_target_positions"),
    *("n_positions", "max_sequence_length", "seq_length"),  # in models that bring their own code
)


@dataclass(frozen=True)
class Scores:
    kl: float
    """Mean KL(reference || model) per token, in nats."""
    perplexity: float
    top1_agreement: float


class Reference:
    """What the float model makes of some rows. It keeps features, not logits, and outlives the model.

    Args:
        mask: `[rows, length]`, true for the tokens that count. The scores are of the predictions of those.
        shared: Each rank of `torch.distributed` runs a share of the rows. All must call, and get one result.
    """

    def __init__(
        self, model: PreTrainedModel, rows: Tensor, mask: Tensor | None = None, shared: bool = False
    ) -> None:
        self.rows = rows
        self._shared = shared and torch.distributed.is_available() and torch.distributed.is_initialized()
        own = slice(None)
        if self._shared:
            own = slice(torch.distributed.get_rank(), None, torch.distributed.get_world_size())
        targets = next_tokens(rows, mask)[own]
        # A row's last position has no next token, but two models can still be compared on it.
        self._counted = torch.ones_like(targets).bool() if mask is None else targets != IGNORED_LABEL
        self._own_rows, self._targets = rows[own], targets[self._counted]
        self._features, head = run_to_head(model, self._own_rows, self._counted, "Running the float model")
        self.head = head.copied()  # a loaded weight is a view of the model's file, and keeps all of it mapped

    def own_scores(self) -> Scores:
        return self._compare(self._features, self.head)

    def score(self, model: PreTrainedModel, label: str = "Scoring") -> Scores:
        return self._compare(*run_to_head(model, self._own_rows, self._counted, label))

    @torch.no_grad()
    def _compare(self, features: Tensor, head: Head) -> Scores:
        # `evaluate` takes seconds to import.
        from hf_qat.evaluation.metrics.kl import KL
        from hf_qat.evaluation.metrics.perplexity import Perplexity
        from hf_qat.evaluation.metrics.top1_agreement import Top1Agreement

        kl, perplexity, agreement = KL(), Perplexity(), Top1Agreement()
        is_own, size = head is self.head, head.tokens_per_chunk(features)
        chunks = zip(*(part.split(size) for part in (self._features, features, self._targets)), strict=True)
        with computing_in(torch.float32, features.device):
            for theirs, ours, targets in chunks:
                actual = head.logits(ours)
                perplexity.add_batch(predictions=actual, references=targets, shift=False)
                if not is_own:
                    expected = self.head.logits(theirs)
                    kl.add_batch(predictions=actual, references=expected)
                    agreement.add_batch(predictions=actual, references=expected)
        scores = {kl.key: 0.0, agreement.key: 1.0}
        for metric in [perplexity] if is_own else [perplexity, kl, agreement]:
            scores |= metric.compute(shared=self._shared)
        return Scores(**scores)


def require_same_classes(teacher: int, student: int) -> None:
    if teacher != student:
        raise QATError(
            f"The float model has {teacher} output classes and the quantized one {student}: "
            "use a teacher or reference with the same vocabulary."
        )


def context_limit(config: object) -> int | None:
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def next_tokens(rows: Tensor, mask: Tensor | None) -> Tensor:
    """For each position, the token that it should predict, if that one counts."""
    labels = rows.long() if mask is None else rows.long().where(mask.to(rows.device), IGNORED_LABEL)
    return nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


@torch.no_grad()
def run_to_head(model: PreTrainedModel, rows: Tensor, counted: Tensor, label: str) -> tuple[Tensor, Head]:
    """The features of the counted positions, and the head that turns them into logits."""
    if not len(rows):  # the head is still needed
        rows, counted = rows.new_ones(1, 2), counted.new_zeros(1, 2)
    size, parts = max(1, 1024 // rows.shape[1]), []
    with evaluating(model), computing_in(torch.float32, model.device):
        split = HeadSplit(model)
        batches = list(zip(rows.split(size), counted.split(size), strict=True))
        for batch, wanted in progress(batches, label, "batch"):
            features, head = split.run(model, {"input_ids": batch.to(model.device), "use_cache": False})
            parts.append(features[wanted.to(features.device)])
    return torch.cat(parts), head.detached()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
