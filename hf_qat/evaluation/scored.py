"""The tokens of one file that a model is scored on."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_qat.data.tokenizing import Tokenized
from hf_qat.data.windows import windows

Unit = list[Tokenized]
"""The examples made of one chat, or one window of text, which has no place. Units count as independent."""


@dataclass(frozen=True)
class Scored:
    name: str
    measure: str
    """Such as "the replies of 20 chats"."""
    units: Sequence[Unit]
    context: int | None = None
    """An example that is longer is scored in several windows, which open with `bos`."""
    bos: int | None = None

    def rows(self, index: int) -> list[Tokenized]:
        """What a model is run on for one unit, each row alone."""
        unit = self.units[index]
        return [row for each in unit for row in windows(each, self.context or len(each.ids), self.bos)]

    def all_rows(self) -> Iterator[Tokenized]:
        return (row for index in range(len(self.units)) for row in self.rows(index))

    def chats(self) -> Iterator[tuple[int, Unit]]:
        """The units that are examples, after their indices."""
        return ((index, unit) for index, unit in enumerate(self.units) if unit[0].place)

    @cached_property
    def digest(self) -> str:
        """Scores can be compared only where this is the same."""
        digest = hashlib.sha256()
        for row in self.all_rows():
            digest.update(row.ids.astype("<i4").tobytes() + compared(row).tobytes())
        return digest.hexdigest()

    def largest_token(self) -> int:
        return max(int(row.ids.max()) for row in self.all_rows())


def compared(row: Tokenized) -> np.ndarray:
    """The positions whose predictions count. Without a mask even the last does, for KL and agreement."""
    return np.ones(len(row.ids), bool) if row.mask is None else np.append(row.mask[1:], False)
