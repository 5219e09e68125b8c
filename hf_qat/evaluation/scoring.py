"""Perplexity, KL and top-1 agreement against a reference model, in fp32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.tokenizing import Tokenized
from hf_qat.errors import QATError
from hf_qat.evaluation.scored import Scored, compared
from hf_qat.evaluation.scores import Scores
from hf_qat.kernels.device import computing_in
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.log import progress

WINDOWS = 16
WINDOW_LENGTH = 512
_CONTEXT_NAMES = (
    *("max_position_embeddings", "max_seq_len", "max_target_positions"),
    *("n_positions", "max_sequence_length", "seq_length"),  # in models that bring their own code
)
_TOKENS_IN_A_PASS = 1024


class Batch(NamedTuple):
    """Rows that are padded on the right, where no token of a causal model looks."""

    rows: Tensor
    counted: Tensor
    """The positions whose predictions count. The next two have an entry for each of them."""
    targets: Tensor
    units: Tensor


class Reference:
    """What a model makes of some files, for scoring others against it.

    Args:
        shared: Each rank of `torch.distributed` runs a share of the rows. All must call, and get one result.
        holds_model: Runs the model again beside each that is scored. By default its last hidden states are
            kept instead, so that it can be let go.
    """

    def __init__(
        self, model: PreTrainedModel, files: Sequence[Scored], shared: bool = False, holds_model: bool = False
    ) -> None:
        self.files, self._shared = files, shared
        self._own: list[Scores] | None = None
        run = Runner(model)
        self._run = run if holds_model else None
        # A loaded weight is a view of the model's file, and keeps all of it mapped.
        self.head = run.head() if holds_model else run.head().copied()
        self._device, self._features = model.device, []
        for file in () if holds_model else files:
            self._features.append(
                [run(each)[0].cpu() for each in self._batches(file, "Running the reference")]
            )

    def own_scores(self) -> list[Scores]:
        """For each file. They come at no cost once another model has been scored."""
        return self._own or self._score(None, "Scoring")

    def score(self, model: PreTrainedModel, label: str = "Scoring") -> list[Scores]:
        """For each file."""
        return self._score(Runner(model), label)

    def _score(self, run: "Runner | None", label: str) -> list[Scores]:
        sums = [self._sums(index, run, label) for index in range(len(self.files))]
        self._own = [Scores.from_sums(n, places, loss, 0 * n, places) for n, places, loss, *_ in sums]
        return [Scores.from_sums(n, places, *rest) for n, places, _, *rest in sums] if run else self._own

    @torch.no_grad()
    def _sums(self, index: int, run: "Runner | None", label: str) -> np.ndarray:
        """By unit: tokens, positions, the reference's loss, and the model's loss, KL and agreements."""
        sums = torch.zeros(6, len(self.files[index].units), dtype=torch.float64)
        for number, batch in enumerate(self._batches(self.files[index], label)):
            theirs = self._run(batch)[0] if self._run else self._features[index][number].to(self._device)
            ours, head = run(batch) if run else (theirs, self.head)
            size = head.tokens_per_chunk(ours)
            for start in range(0, len(ours), size):
                part = slice(start, start + size)
                targets = batch.targets[part].to(self._device)
                with computing_in(torch.float32, self._device):
                    expected = self.head.logits(theirs[part])
                    figures = [
                        targets != IGNORED_LABEL,
                        torch.ones_like(targets),
                        token_loss(expected, targets),
                    ]
                    if run:
                        actual = head.logits(ours[part])
                        require_same_classes(expected.shape[-1], actual.shape[-1])
                        figures += [token_loss(actual, targets), token_kl(actual, expected)]
                        figures += [same_top_token(actual, expected)]
                by_token = torch.stack([each.cpu().double() for each in figures])
                sums[: len(figures)].index_add_(1, batch.units[part], by_token)
        return np.sum(ranks.gathered(sums.numpy()), 0) if self._shared else sums.numpy()

    def _batches(self, file: Scored, label: str) -> Iterator[Batch]:
        share = slice(ranks.index(), None, ranks.count()) if self._shared else slice(None)
        return batches(file, label, share)


class Runner:
    """Runs a model up to its head, in fp32 and without dropout."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        with evaluating(model):
            self._split = HeadSplit(model)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> tuple[Tensor, Head]:
        """The features of the counted positions, and the head that turns them into logits."""
        model = self._model
        with evaluating(model), computing_in(torch.float32, model.device):
            inputs = {"input_ids": batch.rows.to(model.device), "use_cache": False}
            features, head = self._split.run(model, inputs)
        return features[batch.counted.to(features.device)], head.detached()

    def head(self) -> Head:
        row = torch.ones(1, 2, dtype=torch.long)
        return self(Batch(row, row.bool(), row[0], row[0]))[1]


def batches(file: Scored, label: str, share: slice = slice(None)) -> Iterator[Batch]:
    """Short chats share a pass, because a packed model expands its weights in each."""
    sizes = {index: len(unit[0].ids) for index, unit in file.chats()}
    indices = sorted(range(len(file.units))[share], key=lambda index: -sizes.get(index, 0))
    some: list[tuple[int, Tokenized]] = []
    width = 0
    for index in progress(indices, label, "item"):
        for row in file.rows(index):
            if some and (len(some) + 1) * max(width, len(row.ids)) > _TOKENS_IN_A_PASS:
                yield _padded(some, width)
                some, width = [], 0
            some.append((index, row))
            width = max(width, len(row.ids))
    if some:
        yield _padded(some, width)


def _padded(numbered: Sequence[tuple[int, Tokenized]], width: int) -> Batch:
    rows = torch.from_numpy(np.stack([np.resize(row.ids, width) for _, row in numbered])).long()
    counted, targets = torch.zeros_like(rows, dtype=torch.bool), next_tokens(rows, None)
    for at, (_, row) in enumerate(numbered):
        counted[at, : len(row.ids)] = torch.from_numpy(compared(row))
        targets[at, len(row.ids) - 1] = IGNORED_LABEL
    units = torch.tensor([[index] for index, _ in numbered]).expand_as(rows)
    return Batch(rows, counted, targets[counted], units[counted])


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits, targets, ignore_index=IGNORED_LABEL, reduction="none")


def token_kl(logits: Tensor, references: Tensor) -> Tensor:
    expected = references.float().log_softmax(-1)
    gaps = logits.log_softmax(-1).neg_().add_(expected)
    # A class that the reference rules out adds nothing, though its gap is infinite.
    return gaps.mul_(expected.exp_()).masked_fill_(expected == 0, 0).sum(-1)


def same_top_token(logits: Tensor, references: Tensor) -> Tensor:
    return logits.max(-1).indices == references.max(-1).indices


def require_same_classes(teacher: int, student: int) -> None:
    if teacher != student:
        raise QATError(
            f"The reference has {teacher} output classes and the model {student}: "
            "use a teacher or reference with the same vocabulary."
        )


def context_limit(config: object) -> int | None:
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def shared_context(*models: PreTrainedModel) -> int | None:
    """The most tokens that each of the models can see at once, if any has a limit."""
    return min(filter(None, (context_limit(each.config.get_text_config()) for each in models)), default=None)


def next_tokens(rows: Tensor, mask: Tensor | None) -> Tensor:
    """For each position, the token that it should predict, if that one counts."""
    labels = rows.long() if mask is None else rows.long().where(mask.to(rows.device), IGNORED_LABEL)
    return nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
