"""Puts rows of similar length into batches, padded on the right.

No causal model lets a token see what follows it, or another row. So this keeps examples apart in every
architecture, which masks or position ids within one long row do not.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from hf_qat.data.cache import TEACHER_FEATURES, Rows
from hf_qat.data.examples import IGNORED_LABEL

LONG_EXAMPLE = 2048
"""Beyond this many tokens, one example must not set the memory of a whole run, unless its batches are as
large. So calibration sees only its start, and training keeps no activations for it."""
_FILLER_TOKENS = 8
Batch = dict[str, Tensor]


def grouped(sizes: Tensor, batch_rows: int, length: int) -> list[np.ndarray]:
    """The indices in each batch. Rows of one size keep their order, and batches follow their first rows.

    A batch has the room of `batch_rows` rows of `length`. Several short examples take the place of one such
    row, and a long one that of several. One that is too long for a batch is a batch of its own.
    """
    widths = sizes.numpy()
    order, start, batches = np.argsort(-widths, kind="stable"), 0, []
    while start < len(order):
        width = int(widths[order[start]])
        count = batch_rows * (length // width) or max(1, batch_rows * length // width)
        batches.append(order[start : start + count])
        start += count
    return sorted(batches, key=lambda batch: batch[0])


def collated(rows: Sequence[Batch]) -> Batch:
    """It has an `attention_mask` only if it has padding. The teacher's features are joined, not padded."""
    ids = [row["input_ids"] for row in rows]
    sizes = torch.tensor(list(map(len, ids)))
    positions = torch.arange(int(sizes.max()))
    batch = {
        # Observers of activations see every position, so the padding repeats the row's own tokens.
        "input_ids": torch.stack([each[positions % len(each)] for each in ids]),
        "labels": pad_sequence([row["labels"] for row in rows], True, IGNORED_LABEL),
    }
    if sizes.min() < len(positions):
        batch["attention_mask"] = (positions < sizes.unsqueeze(-1)).long()
    if TEACHER_FEATURES in rows[0]:
        batch[TEACHER_FEATURES] = torch.cat([row[TEACHER_FEATURES] for row in rows])
    return batch


class Batches(Dataset[Batch]):
    """The batches of an epoch, which hold every row once. Indices past its end are those of later epochs.

    Args:
        seed: With the epoch, it sets the order. None keeps that of the rows.
        multiple: Batches without a loss make an epoch a multiple of this, so that processes can share it.
        drop_last: Ends an epoch before its incomplete batches instead, unless it has no others.
    """

    def __init__(
        self, rows: Rows, batch_rows: int, seed: int | None = None, multiple: int = 1, drop_last: bool = False
    ) -> None:
        self.rows, self._batch_rows, self._seed = rows, batch_rows, seed
        self._epoch, self._indices = 0, self._indices_in(0)
        steps = -(-len(self._indices) // multiple)
        self._count = multiple * max(1, steps - (drop_last and len(rows) % (batch_rows * multiple) > 0))

    @property
    def positions(self) -> int:
        """The tokens of an epoch, with their padding."""
        sizes = self.rows.sizes.numpy()
        return sum(len(batch) * int(sizes[batch[0]]) for batch in self._indices)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Batch:
        epoch, index = divmod(index, self._count)
        if epoch != self._epoch:
            self._epoch, self._indices = epoch, self._indices_in(epoch)
        if index < len(self._indices):
            return collated([self.rows[row] for row in self._indices[index]])
        filler = {name: part[:_FILLER_TOKENS] for name, part in self.rows[0].items()}
        filler["labels"] = torch.full_like(filler["labels"], IGNORED_LABEL)
        if TEACHER_FEATURES in filler:
            filler[TEACHER_FEATURES] = filler[TEACHER_FEATURES][:0]
        return collated([filler])

    def _indices_in(self, epoch: int) -> list[np.ndarray]:
        order = torch.arange(len(self.rows))
        if self._seed is not None:
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(self._seed + epoch))
        batches = grouped(self.rows.sizes[order], self._batch_rows, self.rows.length)
        return [order.numpy()[batch] for batch in batches]


def calibration_batches(rows: Rows, batch_rows: int, tokens: int, share: tuple[int, int]) -> list[Batch]:
    """This process's share of the first rows, up to the one that reaches `tokens`, given (rank, world)."""
    (rank, world), rows = share, replace(rows, features=None)
    longest = max(rows.length, LONG_EXAMPLE)
    sizes = rows.sizes[rank::world].clamp_max(longest)
    sizes = sizes[: 1 + int((sizes.cumsum(0) * world < tokens).sum())]
    return [
        collated([{name: part[:longest] for name, part in rows[rank + at * world].items()} for at in batch])
        for batch in grouped(sizes, batch_rows, rows.length)
    ]
