"""What is read through `datasets`: Hub sets, saved sets, Parquet and Arrow."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import torch

from hf_qat.data.examples import Record
from hf_qat.data.readers.files import DataFile
from hf_qat.data.readers.limits import ROW_CHARACTERS, too_long
from hf_qat.errors import QATError, first_line

_MEDIA = re.compile(r"(Image|Audio|Video|Pdf|Nifti)\(")
_STREAM_BUFFER_ROWS = 10_000


@contextmanager
def reading_through_datasets(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except QATError:
        raise
    except Exception as error:  # each builder, file system and parser raises its own kinds
        raise QATError(
            f"{name} could not be read ({first_line(error.__cause__ or error)}): {fix}."
        ) from error


def is_saved(name: str) -> bool:
    """Whether `save_to_disk` wrote it."""
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all(Path(name, file).is_file() for file in files) for files in marks)


def load_saved(name: str, split: str) -> datasets.Dataset:
    with reading_through_datasets(name, "save it again"):
        saved = datasets.load_from_disk(name)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    if split not in splits:
        raise QATError(
            f"{name} has no split {split!r}: use --dataset_name with a --dataset_split of {[*splits]}."
        )
    return splits[split]


def file_records(file: DataFile) -> Iterator[Record]:
    """The rows of a Parquet or Arrow file, or of a folder that `save_to_disk` wrote."""
    if file.member is not None:
        raise QATError(f"{file.name} cannot be read from inside a zip: unpack it first.")
    if file.path.is_dir():
        yield from table_records(load_saved(file.name, "train"), file.name, "save it again")
        return
    path, fix = glob.escape(str(file.path.absolute())), "check that the file is whole"
    with reading_through_datasets(file.name, fix):
        table = datasets.load_dataset(str(file.kind), data_files=path, split="train", streaming=True)
    yield from table_records(table, file.name, fix)


def table_records(table: Any, name: str, fix: str, seed: int | None = None) -> Iterator[Record]:
    """The rows of a data set or a stream, shuffled if there is a `seed`. `fix` is advice for an error.

    Media is not decoded. Empty bytes stand for each such column, so that it is reported.
    """
    with reading_through_datasets(name, fix):
        media = [key for key, kind in (table.features or {}).items() if _MEDIA.search(repr(kind))]
        table = (table.remove_columns(media) if media else table).with_format(None)
        rows: Iterable[tuple[int, dict[str, Any]]]
        if seed is None:
            rows, unit = enumerate(table), "row"
        elif isinstance(table, datasets.IterableDataset):
            rows, unit = enumerate(table.shuffle(seed, buffer_size=_STREAM_BUFFER_ROWS)), "shuffled row"
        else:  # `Dataset.shuffle` would lose the rows' numbers, which messages name
            rows, unit = ((index, table[index]) for index in random_order(len(table), seed)), "row"
        for index, row in rows:
            place = f"{name}, {unit} {index + 1}"
            if sum(len(value) for value in row.values() if isinstance(value, str | list)) > ROW_CHARACTERS:
                raise too_long(place)
            yield place, {key: _without_nulls(each) for key, each in row.items()} | dict.fromkeys(media, b"")


def random_order(size: int, seed: int) -> Iterator[int]:
    return map(int, torch.randperm(size, generator=torch.Generator().manual_seed(seed)).numpy())


def _without_nulls(value: Any) -> Any:
    """Drops the null keys that Arrow adds to give a column's objects one schema. Templates print them."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(each) for key, each in value.items() if each is not None or key == "content"
        }
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value
