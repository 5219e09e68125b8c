"""Chooses the part of the data that is scored, and so is not trained on."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hf_qat.data.tokenizing import Tokenized

HELD_OUT_TOKENS = 4096
ENOUGH_EXAMPLES = 16
"""Fewer held-out examples, however long, would be a poor basis for model selection."""
_FEWEST_EXAMPLES = 8
_CANDIDATES = 1024


def held_out_count(length: int, training: int) -> int:
    """How many sequences of `length` tokens to hold out beside so many for `training`."""
    return max(1, min(HELD_OUT_TOKENS // length, training // 4))


def whole_texts(sizes: Iterable[tuple[int, int]], total: int, sequences: int, length: int) -> dict[int, int]:
    """Chooses whole texts to fill `sequences`, from (index, size) pairs. Returns their sizes by index."""
    wanted, held, count = min(sequences * length, max(length, total // 4)), {}, 0
    for index, size in sizes:
        if count >= wanted:
            break
        if size and total - count - size >= max(length, total // 3):
            held[index] = size
            count += size
    return held


def tenth_of_text(sizes: Iterable[tuple[int, int]], total: int, length: int) -> dict[int, int]:
    """Chooses about a tenth of the text. Returns, by index, how many tokens to take from a text's end."""
    wanted = min(HELD_OUT_TOKENS, max(total // 10, min(length, total // 4)))
    held, lacking = {}, wanted
    for index, size in sizes:
        if lacking <= 0:
            break
        held[index] = size if size <= lacking + min(length, wanted) else lacking
        lacking -= held[index]
    return held


def content(examples: Sequence[Tokenized]) -> bytes:
    """A digest of a chat's tokens, by which its exact copies are recognized."""
    return hashlib.sha256(b"".join(each.ids.tobytes() for each in examples)).digest()


@dataclass
class _Candidate:
    index: int
    tokens: int
    has_reply: bool
    copies: int = 0


class ExampleChooser:
    """Chooses the examples to hold out. They arrive shuffled, so it need remember only the first."""

    def __init__(self) -> None:
        self._candidates: dict[bytes, _Candidate] = {}
        self.count = self._tokens = 0

    def add(self, index: int, examples: Sequence[Tokenized]) -> None:
        key, tokens = content(examples), sum(len(each.ids) for each in examples)
        self.count, self._tokens = self.count + 1, self._tokens + tokens
        if key in self._candidates:
            self._candidates[key].copies += 1
        elif len(self._candidates) < _CANDIDATES and tokens > 1:
            self._candidates[key] = _Candidate(index, tokens, any(map(has_reply, examples)))

    @property
    def are_all_alike(self) -> bool:
        return len(self._candidates) == 1

    def choose(self) -> dict[bytes, int]:
        """Maps content to index for up to a tenth of the examples, preferring those with few copies."""
        distinct = len(self._candidates) if len(self._candidates) < _CANDIDATES else self.count
        most = max(distinct // 10, min(_FEWEST_EXAMPLES, distinct // 4), 1)
        with_reply = {key: each for key, each in self._candidates.items() if each.has_reply}
        held: dict[bytes, int] = {}
        tokens = 0
        for key, each in sorted((with_reply or self._candidates).items(), key=lambda item: item[1].copies):
            if len(held) == most or (len(held) >= ENOUGH_EXAMPLES and tokens >= HELD_OUT_TOKENS):
                break
            if 2 * (tokens + each.tokens) <= self._tokens:
                held[key] = each.index
                tokens += each.tokens
        return held


def has_reply(example: Tokenized) -> bool:
    return example.mask is not None and bool(example.mask.any())


held_out_rows = held_out_count  # MOVING
