"""Perplexity, KL and top-1 agreement against a reference model, in fp32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.data.batching import group_by_length, tokens_in_a_pass
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.errors import QATError
from hf_qat.evaluation.scored import Scored, counted_positions
from hf_qat.evaluation.scores import Scores
from hf_qat.kernels.device import in_full_precision
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.log import progress

WINDOWS = 16
WINDOW_LENGTH = 512
_CONTEXT_NAMES = (
    *("max_position_embeddings", "max_seq_len", "max_target_positions"),
    *("n_positions", "max_sequence_length", "seq_length"),  # in models that bring their own code
)
_Run = Callable[[Tensor, Tensor], tuple[Tensor, Head]]
"""From tokens and their counted positions: the last hidden states there, and the head that makes logits."""


class _Batch(NamedTuple):
    """Sequences that are padded on the right, where no token of a causal model looks."""

    input_ids: Tensor
    counted: Tensor
    """The positions whose predictions count. The next two have an entry for each of them."""
    targets: Tensor
    units: Tensor


class Reference:
    """A reference model's outputs on some files, against which other models are scored.

    Args:
        shared: Each rank of `torch.distributed` runs some of the units. All must call, and get one result.
        holds_model: Runs the model again beside each that is scored. By default its last hidden states are
            kept instead, so that it can be let go.
    """

    def __init__(
        self, model: PreTrainedModel, files: Sequence[Scored], shared: bool = False, holds_model: bool = False
    ) -> None:
        self.files, self._shared = files, shared
        self._own: list[Scores] | None = None
        run, probe = _runner(model), torch.ones(1, 2, dtype=torch.long)
        _, head = run(probe, probe.bool())
        self._run = run if holds_model else None
        # A loaded weight is a view of the model's file, and keeps all of it mapped.
        self.head = head if holds_model else head.copied()
        self._device = model.device
        self._hidden_states = [
            [run(ids, counted)[0].cpu() for ids, counted, *_ in self._batches(file, "Running the reference")]
            for file in (() if holds_model else files)
        ]

    def own_scores(self) -> list[Scores]:
        """The reference's own scores on each file. They cost nothing once another model has been scored."""
        return self._own or self._score(None, "Scoring")

    def score(self, model: PreTrainedModel, label: str = "Scoring") -> list[Scores]:
        """The scores of `model` on each file."""
        return self._score(_runner(model), label)

    def _score(self, run: _Run | None, label: str) -> list[Scores]:
        sums = [self._sums(index, run, label) for index in range(len(self.files))]
        self._own = [Scores.from_sums(n, places, loss, 0 * n, places) for n, places, loss, *_ in sums]
        return [Scores.from_sums(n, places, *rest) for n, places, _, *rest in sums] if run else self._own

    @torch.no_grad()
    def _sums(self, index: int, run: _Run | None, label: str) -> np.ndarray:
        """Six sums for each unit: tokens, positions, reference's loss; model's loss, KL and agreements."""
        sums = torch.zeros(6, len(self.files[index].units), dtype=torch.float64)
        for number, batch in enumerate(self._batches(self.files[index], label)):
            inputs = batch.input_ids, batch.counted
            theirs = self._run(*inputs)[0] if self._run else self._hidden_states[index][number]
            theirs = theirs.to(self._device)
            ours, head = run(*inputs) if run else (theirs, self.head)
            size = head.tokens_per_chunk(ours)
            for start in range(0, len(ours), size):
                part = slice(start, start + size)
                targets = batch.targets[part].to(self._device)
                with in_full_precision(self._device):
                    expected = self.head.logits(theirs[part])
                    counts = [targets != IGNORED_LABEL, torch.ones_like(targets)]
                    figures = [*counts, token_loss(expected, targets)]
                    if run:
                        actual = head.logits(ours[part])
                        require_same_classes(expected.shape[-1], actual.shape[-1])
                        figures += [token_loss(actual, targets), token_kl(actual, expected)]
                        figures += [same_top_token(actual, expected)]
                by_token = torch.stack([each.cpu().double() for each in figures])
                sums[: len(figures)].index_add_(1, batch.units[part], by_token)
        return np.sum(ranks.gathered(sums.numpy()), 0) if self._shared else sums.numpy()

    def _batches(self, file: Scored, label: str) -> Iterator[_Batch]:
        """Batches this rank's part of the file's units. Their tokens are read a batch at a time."""
        rank, world = (ranks.index(), ranks.count()) if self._shared else (0, 1)
        units = range(rank, len(file.units), world)
        listed = [(unit, at, len(each.ids)) for unit in units for at, each in enumerate(file.sequences(unit))]
        groups = group_by_length(
            [size for *_, size in listed], lambda size: tokens_in_a_pass(self._device) // size
        )
        for group in progress(groups, label, "batch"):
            owners, places, sizes = zip(*(listed[index] for index in group), strict=True)
            sequences = [file.sequences(unit)[at] for unit, at in zip(owners, places, strict=True)]
            ids = torch.from_numpy(np.stack([np.resize(each.ids, sizes[0]) for each in sequences])).long()
            counted = pad_sequence([torch.from_numpy(counted_positions(each)) for each in sequences], True)
            targets = next_tokens(ids, torch.arange(sizes[0]) < torch.tensor(sizes)[:, None])
            owner_of = torch.tensor(owners)[:, None].expand_as(ids)
            yield _Batch(ids, counted, targets[counted], owner_of[counted])


def _runner(model: PreTrainedModel) -> _Run:
    """Returns a function that runs the model up to its head, in fp32 and without dropout."""
    with evaluating(model):
        split = HeadSplit(model)

    def run(input_ids: Tensor, counted: Tensor) -> tuple[Tensor, Head]:
        with torch.no_grad(), evaluating(model), in_full_precision(model.device):
            inputs = {"input_ids": input_ids.to(model.device), "use_cache": False}
            hidden_states, head = split.run(model, inputs)
        return hidden_states[counted.to(hidden_states.device)], head.detached()

    return run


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


def require_same_vocabulary(model: Any, other: Any, exactly: bool = True) -> None:
    """Refuses two opened models, each with a `name`, `skeleton` and `tokenizer`, whose token ids differ.

    Unless `exactly`, either may have ids that the other lacks, as a GGUF file has for spare embedding rows.
    """
    ours, theirs = model.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    by_id = {index: token for token, index in theirs.items()}
    is_same = ours == theirs if exactly else all(by_id.get(at, token) == token for token, at in ours.items())
    if not is_same or len({each.skeleton.config.get_text_config().vocab_size for each in (model, other)}) > 1:
        raise QATError(f"{other.name} has another vocabulary than {model.name}: use a model of its family.")


def shared_context(*models: PreTrainedModel) -> int | None:
    """The most tokens that each of the models can see at once, if any has a limit."""
    limits = []
    for model in models:
        stated = (getattr(model.config.get_text_config(), name, None) for name in _CONTEXT_NAMES)
        limits += [limit for limit in stated if isinstance(limit, int) and limit > 0][:1]
    return min(limits, default=None)


def next_tokens(ids: Tensor, mask: Tensor) -> Tensor:
    """For each position, the token that it should predict, or `IGNORED_LABEL` if `mask` excludes that."""
    labels = ids.long().where(mask, IGNORED_LABEL)
    return nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts a model in eval mode, and then gives each module back the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
