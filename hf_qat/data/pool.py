"""Draws documents at random, and divides their tokens between training and held-out sequences."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hf_qat.data.documents import Documents
from hf_qat.data.packing import packed, split_example
from hf_qat.data.spool import Spool
from hf_qat.data.tokenizing import DocumentTokenizer, Tokenized, added_bos, unmasked
from hf_qat.log import progress

HELD_OUT_TOKENS = 4096
_ENOUGH_EXAMPLES = 16
"""Fewer held-out examples, however long, would be a poor basis for model selection."""
_FEWEST_EXAMPLES = 8
_CANDIDATES = 1024
"""Examples arrive shuffled, so those to hold out can be chosen among the first."""
COPY = "left out for being a copy of a held-out example"
TRAINED_COPY = "trained on though a copy is held out, because all examples are the same"
WINDOWED = "split into windows, for being longer than the model's context or the budget"


def held_out_count(length: int, training: int) -> int:
    """How many sequences of `length` tokens to hold out beside so many for `training`."""
    return max(1, min(HELD_OUT_TOKENS // length, training // 4))


def _whole_texts(sizes: Iterable[tuple[int, int]], total: int, sequences: int, length: int) -> dict[int, int]:
    """Chooses whole texts to fill `sequences`, from (index, size) pairs. Returns their sizes by index."""
    wanted, held, count = min(sequences * length, max(length, total // 4)), {}, 0
    for index, size in sizes:
        if count >= wanted:
            break
        if size and total - count - size >= max(length, total // 3):
            held[index] = size
            count += size
    return held


def _tenth_of_text(sizes: Iterable[tuple[int, int]], total: int, length: int) -> dict[int, int]:
    """Chooses about a tenth of the text. Returns, by index, how many tokens to take from a text's end."""
    wanted = min(HELD_OUT_TOKENS, max(total // 10, min(length, total // 4)))
    held, lacking = {}, wanted
    for index, size in sizes:
        if lacking <= 0:
            break
        held[index] = size if size <= lacking + min(length, wanted) else lacking
        lacking -= held[index]
    return held


def _content(examples: Sequence[Tokenized]) -> bytes:
    """A digest of a chat's tokens, by which its exact copies are recognized."""
    return hashlib.sha256(b"".join(each.ids.tobytes() for each in examples)).digest()


@dataclass
class _Candidate:
    """An example that may be held out."""

    index: int
    tokens: int
    has_reply: bool
    copies: int = 0


def _tenth_of_examples(candidates: dict[bytes, _Candidate], count: int, total: int) -> dict[bytes, int]:
    """Chooses up to a tenth of `count` examples with `total` tokens, preferring those with few copies.

    Returns their indices by content.
    """
    distinct = len(candidates) if len(candidates) < _CANDIDATES else count
    most = max(distinct // 10, min(_FEWEST_EXAMPLES, distinct // 4), 1)
    with_reply = {key: each for key, each in candidates.items() if each.has_reply}
    held: dict[bytes, int] = {}
    tokens = 0
    for key, each in sorted((with_reply or candidates).items(), key=lambda item: item[1].copies):
        if len(held) == most or (len(held) >= _ENOUGH_EXAMPLES and tokens >= HELD_OUT_TOKENS):
            break
        if 2 * (tokens + each.tokens) <= total:
            held[key] = each.index
            tokens += each.tokens
    return held


def _has_reply(example: Tokenized) -> bool:
    return example.mask is not None and bool(example.mask.any())


@dataclass(frozen=True)
class SequencePlan:
    """All that decides which sequences are made of the documents, apart from the tokenizer."""

    length: int
    """The length of a sequence of plain text."""
    tokens: int | None
    """The budget for training. None takes all the data."""
    seed: int
    learns: bool = False
    """Whether it is for a fine-tune, which learns all of the data, and of an example only its replies."""
    cut: int | None = None
    """The length at which examples are cut, if --max_length gives one."""
    context: int | None = None
    """The most tokens that the model can see at once."""


class Pool:
    """As many tokenized documents as the budget needs. No token is both trained on and held out.

    A sequence's mask marks the tokens that have a loss. Without a mask, all have.
    """

    def __init__(
        self,
        documents: Documents,
        tokenizer: PreTrainedTokenizerBase,
        plan: SequencePlan,
        store: Spool,
        scratch: Path,
    ) -> None:
        self._plan, self._store, self._tally = plan, store, documents.tally
        self._bos = added_bos(tokenizer)
        self._candidates: dict[bytes, _Candidate] = {}
        self.lengths: Counter[int] = Counter()
        self.left_over = 0
        """The tokens that were read and are in no sequence, once all sequences have been taken."""
        self.examples = self._example_tokens = self._text_tokens = 0
        tokenize = DocumentTokenizer(tokenizer, documents.tally, plan.cut, plan.learns)
        with closing(documents.shuffled(plan.seed, scratch)) as shuffled:
            grouped = _grouped(tokenize(shuffled))
            read = progress(grouped, "Reading the data", "document", show=not plan.tokens)
            self.is_all = self._read(read) or len(store) == documents.size

        length, total = plan.length, self._text_tokens
        # Distilling text needs only a sample of it, so whole documents and full sequences will do.
        self._is_sample = not (plan.learns or self.examples)
        self._held_sequences = held_out_count(length, min(total, plan.tokens or total) // length)
        sizes = ((index, len(first.ids)) for index, (first, *_) in self._documents() if first.mask is None)
        self._held_text = (
            _whole_texts(sizes, total, self._held_sequences, length)
            if self._is_sample
            else _tenth_of_text(sizes, total, length)
        )
        self._held_examples = _tenth_of_examples(self._candidates, self.examples, self._example_tokens)

    def training(self) -> Iterator[Tokenized]:
        """The training sequences. Call it only once, since it counts what it leaves out."""
        return self._sequences(self._training_documents(), self._plan.tokens)

    def held_out(self) -> Iterator[Tokenized]:
        """The held-out text, then the held-out examples. If these have no replies, all tokens count."""
        texts = ((self._store[index][0], size) for index, size in self._held_text.items())
        ends = (text._replace(ids=text.ids[len(text.ids) - size :]) for text, size in texts)
        yield from self._sequences(
            ends, self._held_sequences * self._plan.length if self._is_sample else None
        )
        for each in self.held_out_examples():
            yield from self._windows(each if _has_reply(each) else unmasked(each))

    def held_out_examples(self) -> list[Tokenized]:
        held = [each for index in sorted(self._held_examples.values()) for each in self._store[index]]
        return list(filter(_has_reply, held)) or held

    def _windows(self, example: Tokenized, budget: int | None = None) -> Iterator[Tokenized]:
        size = len(example.ids)
        longest = min(self._plan.context or size, budget or size)
        if size > longest:
            self._tally.count(WINDOWED, example.place)
        return split_example(example, longest, self._bos)

    def _read(self, documents: Iterable[list[Tokenized]]) -> bool:
        """Stores documents until the budget is met. Returns whether they ran out first."""
        length, count = self._plan.length, -(-(self._plan.tokens or 0) // self._plan.length)
        wanted = (count + held_out_count(length, count)) * length if count else math.inf
        longest = 0
        for parts in documents:
            size = sum(len(each.ids) for each in parts)
            if parts[0].mask is None:
                self._text_tokens += size
            else:
                self.examples, self._example_tokens = self.examples + 1, self._example_tokens + size
                wanted += size if self.examples <= _ENOUGH_EXAMPLES else 0
                if (key := _content(parts)) in self._candidates:
                    self._candidates[key].copies += 1
                elif len(self._candidates) < _CANDIDATES and size > 1:
                    self._candidates[key] = _Candidate(len(self._store), size, any(map(_has_reply, parts)))
            self._store.append(parts)
            self.lengths[size] += 1
            longest = max(longest, size)
            # Holding out whole documents may take up to one more than the sequences need.
            if self._text_tokens + self._example_tokens - longest >= wanted:
                return False
        return True

    def _documents(self) -> Iterator[tuple[int, list[Tokenized]]]:
        return ((index, self._store[index]) for index in range(len(self._store)))

    def _training_documents(self) -> Iterator[Tokenized]:
        are_all_alike = len(self._candidates) == 1
        for index, parts in self._documents():
            ids, mask, place = parts[0]
            if mask is None:
                yield Tokenized(ids[: len(ids) - self._held_text.get(index, 0)], None, place)
                continue
            held = self._held_examples.get(_content(parts))
            if held is not None and held != index:
                self._tally.count(TRAINED_COPY if are_all_alike else COPY, place)
            if held is None or (held != index and are_all_alike):
                for each in parts:
                    yield from self._windows(each if self._plan.learns else unmasked(each), self._plan.tokens)

    def _sequences(self, documents: Iterable[Tokenized], budget: int | None) -> Iterator[Tokenized]:
        shortest, room = self._plan.length if self._is_sample else 2, budget or math.inf
        for sequence in packed(documents, self._plan.length, self._bos):
            if shortest <= len(sequence.ids) <= room:
                room -= len(sequence.ids)
                yield sequence
            else:
                self.left_over += len(sequence.ids)


def _grouped(tokenized: Iterable[Tokenized]) -> Iterator[list[Tokenized]]:
    """Groups sequences by their document, since a chat may have become several examples."""
    for _, parts in groupby(tokenized, lambda each: object() if each.mask is None else each.place):
        yield list(parts)
