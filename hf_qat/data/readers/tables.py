"""What is read through `datasets`: Hub sets, saved sets, Parquet and Arrow."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets

from hf_qat.data.examples import Record
from hf_qat.data.readers.files import DataFile
from hf_qat.data.readers.limits import ROW_CHARACTERS, too_long
from hf_qat.errors import QATError, first_line

CHECK_FLAGS = "check --dataset_name, --dataset_config_name and --dataset_split"
_MEDIA = ("Image(", "Audio(", "Video(", "Pdf(", "Nifti(")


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
    is_folder, path = file.path.is_dir(), glob.escape(str(file.path.absolute()))
    with reading_through_datasets(
        file.name, "save it again" if is_folder else "check that the file is whole"
    ):
        if is_folder:
            table = load_saved(file.name, "train")
        else:
            table = datasets.load_dataset(str(file.kind), data_files=path, split="train", streaming=True)
        yield from table_records(enumerate(as_plain_rows(table)), f"{file.name}, row", media_of(table))


def media_of(table: Any) -> list[str]:
    return [name for name, kind in (table.features or {}).items() if any(m in repr(kind) for m in _MEDIA)]


def as_plain_rows(table: Any) -> Any:
    """The table without a saved format such as torch's, and without media, which would be decoded."""
    media = media_of(table)
    return (table.remove_columns(media) if media else table).with_format(None)


def table_records(
    rows: Iterable[tuple[int, dict[str, Any]]], label: str, media: list[str]
) -> Iterator[Record]:
    """Makes records of numbered rows. Empty bytes stand for each `media` column, so that it is reported."""
    for index, row in rows:
        place = f"{label} {index + 1}"
        if sum(len(value) for value in row.values() if isinstance(value, str | list)) > ROW_CHARACTERS:
            raise too_long(place)
        yield place, {name: _without_nulls(value) for name, value in row.items()} | dict.fromkeys(media, b"")


def _without_nulls(value: Any) -> Any:
    """Drops the null keys that Arrow adds to give a column's objects one schema. Templates print them."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(each) for key, each in value.items() if each is not None or key == "content"
        }
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value
