"""Reads files and Hub data sets as documents, in their own order or shuffled."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence, Set
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from hf_qat.data.examples import Document, Record, Text
from hf_qat.data.readers import tables
from hf_qat.data.readers.columns import MAIN_NAMES, PROMPTS, RowReader
from hf_qat.data.readers.csv_rows import csv_records
from hf_qat.data.readers.encoding import decoded, encoding_of
from hf_qat.data.readers.files import DataFile, find_files
from hf_qat.data.readers.json_rows import json_records
from hf_qat.data.readers.limits import lines_of
from hf_qat.data.readers.passages import passages, trimmed
from hf_qat.data.readers.reading import Reading
from hf_qat.data.spool import spool
from hf_qat.data.tally import Tally
from hf_qat.errors import QATError
from hf_qat.integrations.private_names import dataset_fingerprint
from hf_qat.serialization.cache import cache_root, private_folder

_PASSAGE_CHARACTERS = 1 << 16
_CHECK_FLAGS = "check --dataset_name, --dataset_config_name and --dataset_split"
_READ_AGAIN = "run the same command again if the connection broke, or else repair the data set's files"
_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')


class Documents(ABC):
    """The documents of one source of data. Nothing is read until they are iterated."""

    def __init__(self, name: str, reading: Reading | None, learns: bool) -> None:
        self.name, self.reading, self.tally = name, reading or Reading(), Tally()
        self.learns = learns
        """True for a fine-tune, which refuses a row that it would learn only a part of."""
        self.size: int | None = None
        """The number of documents, once `shuffled` has given the first. None for a stream."""
        self.shares_flags = False
        """Whether other data is read with the same flags, which may then name columns that this lacks."""

    @abstractmethod
    def __iter__(self) -> Iterator[Document]: ...

    @abstractmethod
    def shuffled(self, seed: int, scratch: Path) -> Generator[Document, None, None]: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """A string that changes whenever the documents do."""


class _Files(Documents):
    def __init__(
        self, name: str, reading: Reading | None, learns: bool, passage_characters: int, paths: Iterable[str]
    ) -> None:
        super().__init__(name, reading, learns)
        self._passage_characters = passage_characters
        self._files = _find(paths, self.tally)

    def __iter__(self) -> Iterator[Document]:
        return self._documents(trims=False)  # scores are of the text exactly as it is

    def shuffled(self, seed: int, scratch: Path) -> Generator[Document, None, None]:
        with spool(scratch) as stored:
            for document in self._documents(trims=True):
                stored.append(document)
            self.size = len(stored)
            yield from (stored[index] for index in tables.random_order(self.size, seed))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self._files, self._passage_characters)).encode())
        for path in dict.fromkeys(file.path for file in self._files):
            if path.is_dir():
                digest.update(dataset_fingerprint(tables.load_saved(str(path), "train")).encode())
                continue
            with tables.reading_through_datasets(str(path), "check its permissions"), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _documents(self, trims: bool) -> Iterator[Document]:
        reader = RowReader(self.reading, self.tally, self.learns, self.shares_flags or len(self._files) > 1)
        empty = []
        for file in self._files:
            is_empty = True
            for document in self._read(file, reader, trims):
                is_empty = is_empty and isinstance(document, Text) and not document.text.strip()
                yield document
            if is_empty:
                empty.append(file.name)
        if not self.shares_flags:
            reader.finish(self.name)
        if len(empty) == len(self._files):
            dropped = "".join(f" ({event})" for event in self.tally.events())
            raise QATError(f"{self.name} is empty{dropped}: give a file with text in it.")
        for name in empty:
            self.tally.count("file(s) with no text", name)

    def _read(self, file: DataFile, reader: RowReader, trims: bool) -> Iterator[Document]:
        records, text = _open(file, MAIN_NAMES, self.reading, self.tally)
        if records is not None:
            yield from reader.documents(records, file.name)
            return
        self.tally.found(file.name, "plain text")
        line = 1
        for passage in passages(trimmed(text) if trims else text, self._passage_characters):
            yield Text(f"{file.name}, line {line}", passage, is_complete=False)
            line += passage.count("\n")


class _Table(Documents):
    """A `datasets.Dataset`, of which only the rows that are used are read, or a stream."""

    def __init__(self, name: str, reading: Reading | None, learns: bool, table: Any, version: str) -> None:
        super().__init__(name, reading, learns)
        self._table, self._version = table, version

    def __iter__(self) -> Iterator[Document]:
        return self._documents(seed=None)

    def shuffled(self, seed: int, scratch: Path) -> Generator[Document, None, None]:
        self.size = len(self._table) if isinstance(self._table, datasets.Dataset) else None
        return self._documents(seed)

    def fingerprint(self) -> str:
        return self._version

    def _documents(self, seed: int | None) -> Generator[Document, None, None]:
        reader = RowReader(self.reading, self.tally, self.learns, self.shares_flags)
        records = tables.table_records(self._table, self.name, _READ_AGAIN, seed)
        yield from reader.documents(records, self.name)
        if not self.shares_flags:
            reader.finish(self.name)


def read_file(
    path: str, reading: Reading | None = None, learns: bool = False, shares_flags: bool = False
) -> Documents:
    documents = read_files([path], reading, learns=learns)
    documents.shares_flags = shares_flags
    return documents


def read_files(
    paths: Sequence[str],
    reading: Reading | None = None,
    passage_characters: int = _PASSAGE_CHARACTERS,
    learns: bool = False,
) -> Documents:
    """Reads files, folders or globs: plain text in passages of about the given size, all else by row."""
    if len(paths) == 1 and tables.is_saved(paths[0]):
        return read_dataset(paths[0], None, "train", reading, learns=learns)
    return _Files(", ".join(paths), reading, learns, passage_characters, paths)


def read_dataset(
    name: str,
    config: str | None,
    split: str,
    reading: Reading | None = None,
    passage_characters: int = _PASSAGE_CHARACTERS,
    streaming: bool = False,
    learns: bool = False,
) -> Documents:
    """Reads a split of a data set on the Hub or in a folder."""
    if Path(name).is_file():
        raise QATError(f"{name} is a file: give it as --train_file.")
    if tables.is_saved(name):
        if config is not None:
            raise QATError(f"{name} was saved with one configuration: drop --dataset_config_name.")
        table = tables.load_saved(name, split)
        return _Table(name, reading, learns, table, dataset_fingerprint(table))
    with tables.reading_through_datasets(name, _CHECK_FLAGS):
        builder = datasets.load_dataset_builder(name, config)
        files = builder.config.data_files or {}
        if split in files and _is_plain_folder(name) and not streaming:
            return _Files(name, reading, learns, passage_characters, files[split])
        if files and Path(name).is_dir():  # otherwise `datasets` misses changes to the files a card names
            copies = str(private_folder(cache_root() / "datasets"))  # its own cache is readable by all
            builder = datasets.load_dataset_builder(name, config, data_files=files, cache_dir=copies)
        if streaming:  # the builder's folder is named for the files' revisions
            stream = builder.as_streaming_dataset(split)
            return _Table(name, reading, learns, stream, f"{builder.cache_dir} {split}")
        builder.download_and_prepare()
        table = builder.as_dataset(split)
        return _Table(name, reading, learns, table, dataset_fingerprint(table))


def read_records(path: str, reading: Reading) -> Iterator[Record]:
    """Reads a file's rows without making documents of them. Each line of plain text is a `text`."""
    for file in _find([path], tally := Tally()):
        records, text = _open(file, MAIN_NAMES | {*PROMPTS}, reading, tally)
        lines = enumerate(lines_of(text, file.name), 1)
        yield from records or (
            (f"{file.name}, line {n}", {"text": each.strip()}) for n, each in lines if each.strip()
        )


def _find(paths: Iterable[str], tally: Tally) -> list[DataFile]:
    """The files behind the paths. One that several of them lead to is listed once."""
    found: dict[tuple[Path, str | None], DataFile] = {}
    for path in paths:
        for file in [DataFile(Path(path))] if tables.is_saved(path) else find_files(path, tally):
            found.setdefault((file.path.parent.resolve() / file.path.name, file.member), file)
    return list(found.values())


def _open(
    file: DataFile, names: Set[str], reading: Reading, tally: Tally
) -> tuple[Iterator[Record] | None, Iterable[str]]:
    """A file's rows or, if it is plain text, None and that text."""
    if file.path.is_dir() or file.kind in ("parquet", "arrow"):
        return tables.file_records(file), ()
    if (encoding := encoding_of(file.open, file.name, reading.encoding)) != "utf-8":
        tally.found(file.name, encoding)
    rest = decoded(file.open, file.name, encoding)
    text = chain([opening := next(rest, "")], rest)
    if file.kind == "json" or (file.kind is None and _JSON_OPENING.match(opening)):
        return json_records(text, file.name, names | reading.main_names(), tally), ()
    if file.kind == "csv":
        return csv_records(text, file.name, names, reading, tally), ()
    return None, text


def _is_plain_folder(name: str) -> bool:
    """Whether it is a folder without a data set card, which could tell `datasets` how to read its files."""
    card = Path(name, "README.md")
    return Path(name).is_dir() and not (card.is_file() and card.read_bytes().startswith(b"---"))
