"""The token sequences of one file, or of the held-out data, that models are scored on."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_qat.data.packing import split_example
from hf_qat.data.tokenizing import Tokenized

Unit = list[Tokenized]
"""What standard errors treat as one draw: the examples made of one chat, or windows of text that overlap."""


@dataclass(frozen=True)
class Scored:
    """An evaluation set."""

    name: str
    measure: str
    """What counts, in words, such as "the replies of 20 chats"."""
    units: Sequence[Unit]
    context: int | None = None
    """An example that is longer is scored in several windows, which open with `bos`."""
    bos: int | None = None

    def sequences(self, index: int) -> list[Tokenized]:
        """The sequences that a model is run on for one unit."""
        unit = self.units[index]
        return [
            part for each in unit for part in split_example(each, self.context or len(each.ids), self.bos)
        ]

    def all_sequences(self) -> Iterator[Tokenized]:
        return (each for index in range(len(self.units)) for each in self.sequences(index))

    def chats(self) -> Iterator[tuple[int, Unit]]:
        """The units that are examples, with their indices. A window of text has no `place`."""
        return ((index, unit) for index, unit in enumerate(self.units) if unit[0].place)

    @cached_property
    def digest(self) -> str:
        """Identifies the tokens that count. Two scores can be compared only if it is the same."""
        digest = hashlib.sha256()
        for each in self.all_sequences():
            digest.update(each.ids.astype("<i4").tobytes() + counted_positions(each).tobytes())
        return digest.hexdigest()


def counted_positions(sequence: Tokenized) -> np.ndarray:
    """The positions whose predictions count. Without a mask even the last does, for KL and agreement."""
    return np.ones(len(sequence.ids), bool) if sequence.mask is None else np.append(sequence.mask[1:], False)
