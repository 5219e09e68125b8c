"""Reads files and Hub sets as sequences of documents."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from hf_qat.data.examples import Document, Text
from hf_qat.data.readers import tables
from hf_qat.data.readers.charsets import decoded
from hf_qat.data.readers.columns import documents_of
from hf_qat.data.readers.csv_rows import csv_records
from hf_qat.data.readers.files import DataFile, find_files, unpacked
from hf_qat.data.readers.json_rows import json_records
from hf_qat.data.readers.passages import passages, trimmed
from hf_qat.data.readers.reading import Reading
from hf_qat.data.shuffling import random_order, spool
from hf_qat.data.tally import Tally
from hf_qat.errors import QATError
from hf_qat.formats.cache_folder import cache_root, private_folder

_PASSAGE_CHARACTERS = 1 << 16
_STREAM_BUFFER_ROWS = 10_000
_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')


class Documents(ABC):
    """Nothing is read until they are iterated."""

    def __init__(self, name: str, reading: Reading | None) -> None:
        self.name, self.reading, self.tally = name, reading or Reading(), Tally()

    @abstractmethod
    def __iter__(self) -> Iterator[Document]: ...

    @abstractmethod
    def shuffled(self, seed: int, scratch: Path) -> Generator[Document, None, None]: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """It changes when the documents do."""


class _Files(Documents):
    def __init__(
        self, name: str, reading: Reading | None, passage_characters: int, paths: Iterable[str] = ()
    ) -> None:
        super().__init__(name, reading)
        self._passage_characters = passage_characters
        given = [file for path in paths for file in unpacked(Path(path), self.tally)]
        self._files = given or find_files(name, self.tally)

    def __iter__(self) -> Iterator[Document]:
        return self._documents(trims=False)  # scores are of the text exactly as it is

    def shuffled(self, seed: int, scratch: Path) -> Generator[Document, None, None]:
        with spool(scratch) as stored:
            for document in self._documents(trims=True):
                stored.append(document)
            yield from (stored[index] for index in random_order(len(stored), seed))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self._files, self._passage_characters)).encode())
        for path in dict.fromkeys(file.path for file in self._files):
            with tables.reading_through_datasets(str(path), "check its permissions"), path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
                digest.update(repr(file.tell()).encode())
        return digest.hexdigest()

    def _documents(self, trims: bool) -> Iterator[Document]:
        is_empty = True
        for file in self._files:
            for document in self._read(file, trims):
                is_empty = is_empty and isinstance(document, Text) and not document.text.strip()
                yield document
        if is_empty:
            dropped = "".join(f" ({event})" for event in self.tally.events())
            raise QATError(f"{self.name} is empty{dropped}: give a file with text in it.")

    def _read(self, file: DataFile, trims: bool) -> Iterator[Document]:
        if file.kind in ("parquet", "arrow"):
            return documents_of(tables.file_records(file), file.name, self.reading, self.tally)
        rest = self._text(file)
        text = chain([opening := next(rest, "")], rest)
        if file.kind == "json" or (file.kind is None and _JSON_OPENING.match(opening)):
            records = json_records(text, file.name, self.reading)
        elif file.kind == "csv":
            records = csv_records(text, file.name, self.reading, self.tally)
        else:
            return self._passages(trimmed(text) if trims else text, file.name)
        return documents_of(records, file.name, self.reading, self.tally)

    def _passages(self, chunks: Iterator[str], name: str) -> Iterator[Document]:
        self.tally.found(name, "plain text")
        line = 1
        for text in passages(chunks, self._passage_characters):
            yield Text(f"{name}, line {line}", text, is_complete=False)
            line += text.count("\n")

    def _text(self, file: DataFile) -> Iterator[str]:
        with file.open() as stream:
            yield from decoded(stream, file.name, self.reading.encoding, self.tally)


class _Table(Documents):
    """A `datasets.Dataset`, of which only the rows that are used are read, or a stream."""

    def __init__(self, name: str, reading: Reading | None, table: Any, fingerprint: str) -> None:
        super().__init__(name, reading)
        self._table, self._fingerprint = tables.as_plain_rows(table), fingerprint

    def __iter__(self) -> Iterator[Document]:
        return self._read(enumerate(self._table), "row")

    def shuffled(self, seed: int, scratch: Path) -> Generator[Document, None, None]:
        table = self._table
        if isinstance(table, datasets.IterableDataset):
            return self._read(enumerate(table.shuffle(seed, buffer_size=_STREAM_BUFFER_ROWS)), "shuffled row")
        return self._read(((index, table[index]) for index in random_order(len(table), seed)), "row")

    def fingerprint(self) -> str:
        return self._fingerprint

    def _read(self, rows: Iterable[tuple[int, dict[str, Any]]], unit: str) -> Generator[Document, None, None]:
        with tables.reading_through_datasets(self.name, tables.CHECK_FLAGS):
            records = tables.table_records(rows, f"{self.name}, {unit}")
            yield from documents_of(records, self.name, self.reading, self.tally)


def read_file(
    path: str, reading: Reading | None = None, passage_characters: int = _PASSAGE_CHARACTERS
) -> Documents:
    """A file, folder or glob. Text comes in passages of about the given size, and all else by its rows."""
    if tables.is_saved(path):
        return read_dataset(path, None, "train", reading)
    return _Files(path, reading, passage_characters)


def read_dataset(
    name: str,
    config: str | None,
    split: str,
    reading: Reading | None = None,
    passage_characters: int = _PASSAGE_CHARACTERS,
    streaming: bool = False,
) -> Documents:
    if Path(name).is_file():
        raise QATError(f"{name} is a file: give it as --train_file.")
    if tables.is_saved(name):
        if config is not None:
            raise QATError(f"{name} was saved with one configuration: drop --dataset_config_name.")
        table = tables.load_saved(name, split)
        return _Table(name, reading, table, table._fingerprint)
    with tables.reading_through_datasets(name, tables.CHECK_FLAGS):
        builder = datasets.load_dataset_builder(name, config)
        files = builder.config.data_files or {}
        if split in files and _is_plain_folder(name) and not streaming:
            return _Files(name, reading, passage_characters, files[split])
        if files and Path(name).is_dir():  # otherwise `datasets` misses changes to the files a card names
            copies = str(private_folder(cache_root() / "datasets"))  # its own cache is readable by all
            builder = datasets.load_dataset_builder(name, config, data_files=files, cache_dir=copies)
        if streaming:  # the builder's folder is named for the files' revisions
            return _Table(name, reading, builder.as_streaming_dataset(split), f"{builder.cache_dir} {split}")
        builder.download_and_prepare()
        table = builder.as_dataset(split)
        return _Table(name, reading, table, table._fingerprint)


def _is_plain_folder(name: str) -> bool:
    """A data set's card may tell `datasets` how to read its files. Without one they are anyone's files."""
    card = Path(name, "README.md")
    return Path(name).is_dir() and not (card.is_file() and card.read_bytes().startswith(b"---"))
