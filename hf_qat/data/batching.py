"""Puts sequences of similar length into batches, padded on the right.

No causal model lets a token see what follows it, or another sequence of its batch. So padding keeps examples
apart in every architecture, which masks or position ids within one packed sequence do not.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.sequences import TEACHER_HIDDEN_STATES, Sequences

LONG_EXAMPLE = 2048
"""Calibration cuts a longer example, and training recomputes its activations, so that one example does not
set the memory of a whole run. Neither happens if the run's batches are as large."""
_FILLER_TOKENS = 8
Batch = dict[str, Tensor]


def tokens_in_a_pass(device: torch.device) -> int:
    """Without gradients. Short sequences share a pass, since each one expands or reads all the weights."""
    return 1024 if device.type == "cpu" else 4096


def group_by_length(lengths: ArrayLike, capacity: Callable[[int], int]) -> list[np.ndarray]:
    """Groups the indices of `lengths` into batches, each with its longest sequence first.

    A batch whose longest sequence has n tokens takes `capacity(n)` sequences, and at least one. Sequences of
    one length keep their order, and batches are ordered by their first index.
    """
    lengths = np.asarray(lengths)
    order, start, batches = np.argsort(-lengths, kind="stable"), 0, []
    while start < len(order):
        count = max(1, capacity(int(lengths[order[start]])))
        batches.append(order[start : start + count])
        start += count
    return sorted(batches, key=lambda batch: batch[0])


def _room_of(batch_size: int, length: int) -> Callable[[int], int]:
    """How many sequences of a given size take the place of `batch_size` full ones of `length` tokens."""
    return lambda size: batch_size * (length // size) or batch_size * length // size


def collated(sequences: list[Batch]) -> Batch:
    """Pads sequences into a batch, with an `attention_mask` if they differ in length.

    The teacher's hidden states are concatenated, not padded.
    """
    ids = [each["input_ids"] for each in sequences]
    sizes = torch.tensor(list(map(len, ids)))
    positions = torch.arange(int(sizes.max()))
    batch = {
        # Observers of activations see every position, so the padding repeats the sequence's own tokens.
        "input_ids": torch.stack([each[positions % len(each)] for each in ids]),
        "labels": pad_sequence([each["labels"] for each in sequences], True, IGNORED_LABEL),
    }
    if sizes.min() < len(positions):
        batch["attention_mask"] = (positions < sizes.unsqueeze(-1)).long()
    if TEACHER_HIDDEN_STATES in sequences[0]:
        batch[TEACHER_HIDDEN_STATES] = torch.cat([each[TEACHER_HIDDEN_STATES] for each in sequences])
    return batch


class Batches(Dataset[Batch]):
    """The batches of an epoch, which hold every sequence once. Indices past its end are later epochs'.

    Args:
        batch_size: A batch has room for this many full sequences of plain text.
        seed: With the epoch, it sets the order. None keeps that of the sequences.
        multiple: Batches without a loss make an epoch a multiple of this, so that processes can share it.
        drop_last: Ends an epoch before its incomplete batches instead, unless it has no others.
    """

    def __init__(
        self,
        sequences: Sequences,
        batch_size: int,
        seed: int | None = None,
        multiple: int = 1,
        drop_last: bool = False,
    ) -> None:
        self.sequences, self._seed, self._room = sequences, seed, _room_of(batch_size, sequences.length)
        self._epoch, self._indices = 0, self._indices_in(0)
        steps = -(-len(self._indices) // multiple)
        self._count = multiple * max(1, steps - (drop_last and len(sequences) % (batch_size * multiple) > 0))

    @property
    def positions(self) -> int:
        """The number of tokens in an epoch, padding included."""
        sizes = self.sequences.sizes.numpy()
        return sum(len(batch) * int(sizes[batch[0]]) for batch in self._indices)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Batch:
        epoch, index = divmod(index, self._count)
        if epoch != self._epoch:
            self._epoch, self._indices = epoch, self._indices_in(epoch)
        if index < len(self._indices):
            return collated([self.sequences[each] for each in self._indices[index]])
        filler = {name: part[:_FILLER_TOKENS] for name, part in self.sequences[0].items()}
        filler["labels"] = torch.full_like(filler["labels"], IGNORED_LABEL)
        if TEACHER_HIDDEN_STATES in filler:
            filler[TEACHER_HIDDEN_STATES] = filler[TEACHER_HIDDEN_STATES][:0]
        return collated([filler])

    def _indices_in(self, epoch: int) -> list[np.ndarray]:
        order = torch.arange(len(self.sequences))
        if self._seed is not None:
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(self._seed + epoch))
        return [order.numpy()[batch] for batch in group_by_length(self.sequences.sizes[order], self._room)]


def calibration_batches(
    data: Sequences, batch_size: int, tokens: int, process: tuple[int, int]
) -> list[Batch]:
    """Batches the first sequences, up to the one that reaches `tokens`, for a (rank, world size)."""
    (rank, world), data = process, replace(data.set_aside or data, hidden_states=None)
    longest = max(data.length, LONG_EXAMPLE)
    sizes = data.sizes[rank::world].clamp_max(longest)
    sizes = sizes[: 1 + int((sizes.cumsum(0) * world < tokens).sum())]
    return [
        collated([{name: part[:longest] for name, part in data[rank + at * world].items()} for at in batch])
        for batch in group_by_length(sizes, _room_of(batch_size, data.length))
    ]
