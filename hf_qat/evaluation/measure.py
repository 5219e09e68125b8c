"""Decides what every command scores: the replies of examples, and windows of plain text."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeGuard

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.documents import Documents, read_file
from hf_qat.data.examples import Completion, Document, Text, TokenIds
from hf_qat.data.readers.files import find_files
from hf_qat.data.readers.reading import Reading
from hf_qat.data.readers.tables import is_saved
from hf_qat.data.spool import spool
from hf_qat.data.tally import Tally
from hf_qat.data.tokenizing import CUT, DocumentTokenizer, Tokenized, added_bos, unmasked
from hf_qat.errors import QATError
from hf_qat.evaluation.scored import Scored, Unit, counted_positions
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS, shared_context
from hf_qat.evaluation.text_windows import SpooledText, StridedWindows, require_stride
from hf_qat.kernels.device import available_memory
from hf_qat.log import logger

MAX_EVAL_SAMPLES = 1000
HELD_OUT = "held-out text"
_IN_WHAT_IS_SCORED = "In what is scored: %s."
_MOST_FILES_APART = 10
"""A folder or glob with more holds the shards of one set, or a file for each chat."""


@dataclass(frozen=True)
class Measure:
    """Makes evaluation sets of files or held-out data, and refuses those that could not be scored."""

    tokenizer: PreTrainedTokenizerBase
    """The tokenizer of the model that is judged, with its chat template."""
    models: Sequence[PreTrainedModel]
    """The models that will be scored, with or without their weights. The reference is last."""
    max_length: int | None = None
    max_eval_samples: int = MAX_EVAL_SAMPLES
    windows: int = WINDOWS
    stride: int | None = None

    def read(
        self, paths: Sequence[str], reading: Reading | None = None, shares_flags: bool = False
    ) -> list[Scored]:
        """Makes an evaluation set of each file, named by the last part of its path.

        With `shares_flags`, the columns that `reading` names may be those of the training data alone.
        """
        if not paths:
            return []
        if self.stride is not None:
            require_stride(self.stride, self._length)
        elif self.windows > (most := max(1, self._room() // self._length)):
            raise QATError(f"--windows {self.windows} cannot fit in memory: use fewer than {most}.")
        read = partial(read_file, reading=reading, shares_flags=shares_flags)
        apart = (file for path in paths for file in _apart(path, read))
        paths = list({os.path.normpath(file): file for file in apart}.values())
        names = [Path(path).absolute().name for path in paths]
        names = [name + f" ({number})" * (names.count(name) > 1) for number, name in enumerate(names, 1)]
        files = [self._read(read(path), name) for path, name in zip(paths, names, strict=True)]
        replies = sum(
            counted_positions(each).sum() for file in files for _, unit in file.chats() for each in unit
        )
        for file in files:
            self._require_embedded(file)
        if replies > self._room():
            raise QATError(
                f"The reference's outputs for {replies:,} tokens of replies cannot fit in memory: "
                "lower --max_eval_samples."
            )
        return files

    def held_out(self, sequences: Sequence[Tokenized]) -> Scored:
        """Makes an evaluation set of the sequences that a run holds out."""
        examples = (each for each in sequences if each.place)
        chats = [list(group) for _, group in groupby(examples, lambda each: each.place)]
        windows = [[each] for each in sequences if not each.place]
        return self._scored(HELD_OUT, chats, "example", len(chats), windows)

    @property
    def _length(self) -> int:
        return self.max_length or min(WINDOW_LENGTH, shared_context(*self.models) or WINDOW_LENGTH)

    def _room(self) -> int:
        """For how many tokens the reference's last hidden states, in fp32, fit in half the memory."""
        width = self.models[-1].config.get_text_config().hidden_size
        return available_memory(torch.device("cpu")) // (2 * 4 * width)

    def _require_embedded(self, file: Scored) -> None:
        rows = self.models[-1].config.get_text_config().vocab_size
        if (largest := max(int(each.ids.max()) for each in file.all_sequences())) >= rows:
            token = self.tokenizer.convert_ids_to_tokens(largest)
            raise QATError(
                f"{file.name} has the token {token!r} at {largest}, and the embedding only {rows} rows: "
                "remove it, or save the model after resize_token_embeddings."
            )

    def _read(self, documents: Documents, name: str) -> Scored:
        sample, scratch = _Sample(self.max_eval_samples), Path(tempfile.gettempdir())
        try:
            with spool(scratch) as store:
                text = SpooledText(sample.without_examples(documents), store, self.tokenizer, documents.tally)
                windows = self._windows(text, sample, documents.name)
        except OSError as error:
            raise QATError(
                f"{scratch} cannot hold a copy of {documents.name} ({error.strerror}): set TMPDIR to a "
                "folder with more room."
            ) from error
        chosen = sample.chosen()
        tokenize = DocumentTokenizer(self.tokenizer, documents.tally, self.max_length)
        chats = [list(tokenize([document])) for document in chosen]
        if CUT in documents.tally.counts and not _replies(chats):
            raise QATError(
                f"--max_length {self.max_length} leaves no reply of {documents.name} to score: raise it, or "
                "drop it."
            )
        are_chats = not any(
            isinstance(each, TokenIds) or (isinstance(each, Completion) and not each.is_dialogue)
            for each in chosen
        )
        scored = self._scored(name, chats, "chat" if are_chats else "example", sample.count, windows)
        if not scored.units:
            raise QATError(f"{documents.name} has fewer than two tokens: give more text to score on.")
        documents.tally.log(_IN_WHAT_IS_SCORED)
        if len(chosen) < sample.count:
            logger.info("Scoring %s in %s. --max_eval_samples sets how many.", scored.measure, name)
        return scored

    def _windows(self, text: SpooledText, sample: "_Sample", name: str) -> Sequence[Unit]:
        if self.stride is None:
            return text.windows(self._length, self.windows)
        if sample.count:
            raise QATError(
                f"--stride is for plain text, and {name} has chats, which are scored whole: drop it."
            )
        return StridedWindows(text.tokens(), self._length, self.stride, added_bos(self.tokenizer))

    def _scored(self, name: str, chats: list[Unit], kind: str, total: int, windows: Sequence[Unit]) -> Scored:
        units, part = _replies(chats), "the replies"
        if not units:  # prompts alone can still show how far one model is from another
            units, part = _replies([list(map(unmasked, chat)) for chat in chats]), "all tokens"
        parts = []
        if units:
            parts.append(f"{part} of {f'{len(units):,} of ' * (len(units) < total)}{_counted(total, kind)}")
        if windows and self.stride is not None:
            parts.append(f"the whole text in windows of {self._length:,} tokens, {self.stride:,} apart")
        elif windows:
            lengths = [len(each.ids) for unit in windows for each in unit]
            parts.append(f"{_counted(len(lengths), 'window')} of {max(lengths):,} tokens")
        everything = [*units, *windows] if units else windows
        return Scored(
            name, " and ".join(parts), everything, shared_context(*self.models), added_bos(self.tokenizer)
        )


class _Sample:
    """Up to `limit` examples, spread evenly over a file of unknown length. It holds at most twice as many."""

    def __init__(self, limit: int) -> None:
        self.count, self._limit, self._step = 0, limit, 1
        self._kept: list[Document] = []

    def without_examples(self, documents: Iterable[Document]) -> Iterator[Text | TokenIds]:
        """Yields the plain documents, and draws from the others."""
        for each in documents:
            if _is_plain(each):
                yield each
                continue
            if self.count % self._step == 0:
                self._kept.append(each)
            if len(self._kept) > 2 * self._limit:
                self._kept, self._step = self._kept[::2], 2 * self._step
            self.count += 1

    def chosen(self) -> list[Document]:
        wanted = min(self._limit, len(self._kept))
        return [self._kept[len(self._kept) * index // wanted] for index in range(wanted)]


def _apart(path: str, read: Callable[[str], Documents]) -> list[str]:
    """The paths to score apart: the files of a folder or glob of examples, or else `path` as a whole."""
    if is_saved(path):
        return [path]
    tally = Tally()
    found = dict.fromkeys(file.path for file in find_files(path, tally))
    files = [str(file) for file in found if file.stat().st_size]
    if len(files) < 2 or _is_plain(next(iter(read(path)))):
        return [path]
    if len(files) > _MOST_FILES_APART:
        logger.info("The %d files of %s are scored as one. Name them to score each.", len(files), path)
        return [path]
    tally.log(_IN_WHAT_IS_SCORED)
    return files


def _is_plain(document: Document) -> TypeGuard[Text | TokenIds]:
    return isinstance(document, Text) or (isinstance(document, TokenIds) and document.mask is None)


def _replies(chats: list[Unit]) -> list[Unit]:
    units = ([each for each in chat if counted_positions(each).any()] for chat in chats)
    return [unit for unit in units if unit]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
