"""Draws documents at random, and divides their tokens between training and held-out sequences."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hf_qat.data import holding_out
from hf_qat.data.documents import Documents
from hf_qat.data.holding_out import ENOUGH_EXAMPLES, ExampleChooser, has_reply, held_out_count
from hf_qat.data.packing import packed, split_example
from hf_qat.data.spool import Spool
from hf_qat.data.tokenizing import DocumentTokenizer, Tokenized, added_bos, unmasked
from hf_qat.log import progress

COPY = "left out for being a copy of a held-out example"
TRAINED_COPY = "trained on though a copy is held out, because all examples are the same"
WINDOWED = "split into windows, for being longer than the model's context or the budget"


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
        self._bos, self._chooser = added_bos(tokenizer), ExampleChooser()
        self.lengths: Counter[int] = Counter()
        self.left_over = 0
        """The tokens that were read and are in no sequence, once all sequences have been taken."""
        self._text_tokens = 0
        tokenize = DocumentTokenizer(tokenizer, documents.tally, plan.cut, plan.learns)
        with closing(documents.shuffled(plan.seed, scratch)) as shuffled:
            grouped = _grouped(tokenize(shuffled))
            read = progress(grouped, "Reading the data", "document", show=not plan.tokens)
            self.is_all = self._read(read) or len(store) == documents.size

        length, total = plan.length, self._text_tokens
        # Distilling text needs only a sample of it, so whole documents and full sequences will do.
        self._is_sample = not (plan.learns or self._chooser.count)
        self._held_sequences = held_out_count(length, min(total, plan.tokens or total) // length)
        sizes = ((index, len(first.ids)) for index, (first, *_) in self._documents() if first.mask is None)
        self._held_text = (
            holding_out.whole_texts(sizes, total, self._held_sequences, length)
            if self._is_sample
            else holding_out.tenth_of_text(sizes, total, length)
        )
        self._held_examples = self._chooser.choose()

    @property
    def examples(self) -> int:
        return self._chooser.count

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
            yield from self._windows(each if has_reply(each) else unmasked(each))

    def held_out_examples(self) -> list[Tokenized]:
        held = [each for index in sorted(self._held_examples.values()) for each in self._store[index]]
        return list(filter(has_reply, held)) or held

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
        total = longest = 0
        for parts in documents:
            size = sum(len(each.ids) for each in parts)
            if parts[0].mask is None:
                self._text_tokens += size
            else:
                self._chooser.add(len(self._store), parts)
                wanted += size if self._chooser.count <= ENOUGH_EXAMPLES else 0
            self._store.append(parts)
            self.lengths[size] += 1
            total, longest = total + size, max(longest, size)
            # Holding out whole documents may take up to one more than the sequences need.
            if total - longest >= wanted:
                return False
        return True

    def _documents(self) -> Iterator[tuple[int, list[Tokenized]]]:
        return ((index, self._store[index]) for index in range(len(self._store)))

    def _training_documents(self) -> Iterator[Tokenized]:
        for index, parts in self._documents():
            ids, mask, place = parts[0]
            if mask is None:
                yield Tokenized(ids[: len(ids) - self._held_text.get(index, 0)], None, place)
                continue
            held = self._held_examples.get(holding_out.content(parts))
            if held is not None and held != index:
                self._tally.count(TRAINED_COPY if self._chooser.are_all_alike else COPY, place)
            if held is None or (held != index and self._chooser.are_all_alike):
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
