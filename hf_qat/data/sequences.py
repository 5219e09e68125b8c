"""The token sequences that a run trains on, with the teacher's hidden states where it has them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_qat.data.examples import IGNORED_LABEL

TEACHER_HIDDEN_STATES = "teacher_hidden_states"


@dataclass(frozen=True, eq=False)
class Sequences:
    """Sequences of tokens that a model sees each on its own. They are stored end to end, without padding."""

    tokens: Tensor
    mask: Tensor
    """True for the tokens that have a loss, which a sequence's first never has."""
    bounds: Tensor
    """Sequence i runs from `bounds[i]` up to `bounds[i + 1]`."""
    length: int
    """The length of a full sequence of plain text. An example may be shorter or longer."""
    hidden_states: Callable[[int], Tensor] | None = None
    """Reads the teacher's hidden states for a sequence, by the index that it had before any split."""
    offset: int = 0
    """The index that the first sequence had before any split."""
    set_aside: "Sequences | None" = None
    """The sequences that calibration takes in place of these, so that training gets fresh ones."""

    @classmethod
    def full(cls, tokens: Tensor) -> "Sequences":
        """Makes sequences of plain text from tokens shaped `[count, length]`."""
        count, length = tokens.shape
        mask = (torch.arange(length) > 0).repeat(count)
        return cls(tokens.flatten(), mask, torch.arange(count + 1) * length, length)

    def split_at(self, at: int) -> tuple["Sequences", "Sequences"]:
        cut = int(self.bounds[at])
        before = replace(self, tokens=self.tokens[:cut], mask=self.mask[:cut], bounds=self.bounds[: at + 1])
        after = replace(self, tokens=self.tokens[cut:], mask=self.mask[cut:], bounds=self.bounds[at:] - cut)
        return before, replace(after, offset=self.offset + at)

    def setting_aside(self, count: int) -> "Sequences":
        """All but the first `count` sequences, which are left to calibration."""
        first, rest = self.split_at(count)
        return replace(rest, set_aside=first)

    @property
    def sizes(self) -> Tensor:
        return self.bounds.diff()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        span = slice(*self.bounds[index : index + 2].tolist())
        tokens = self.tokens[span].long()
        sequence = {"input_ids": tokens, "labels": tokens.where(self.mask[span], IGNORED_LABEL)}
        if self.hidden_states is not None:
            sequence[TEACHER_HIDDEN_STATES] = self.hidden_states(self.offset + index)
        return sequence
