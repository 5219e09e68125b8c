"""Reads files and Hub sets as sequences of documents."""

import glob
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets

from hf_qat.errors import QATError, first_line

TOKEN_COLUMN = "input_ids"
_BUILDERS = {".txt": "text", ".text": "text", ".md": "text", "": "text", ".jsonl": "json", ".json": "json"}


@dataclass(frozen=True)
class Documents:
    """Document `i` is the rows from `bounds[i]` up to `bounds[i + 1]`. They stay on disk until read."""

    name: str
    table: datasets.Dataset
    column: str
    bounds: range | list[int]
    are_complete: bool
    """Records are complete texts and get an end token. Passages of a text file run on."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> str:
        return "".join(
            text or "" for text in self.table[self.bounds[index] : self.bounds[index + 1]][self.column]
        )


def check_file(path: str) -> None:
    if not Path(path).is_file():
        raise QATError(f"The file {path} does not exist: check the path.")
    if Path(path).suffix.lower() not in _BUILDERS:
        raise QATError(f"{path} is not a kind of file that can be read: give a .txt or .jsonl file.")
    if Path(path).stat().st_size == 0:
        raise QATError(f"{path} is empty: give a file with text in it.")


def read_file(path: str, column: str | None, passage_characters: int) -> Documents:
    """A JSONL file by its rows; a text file in passages of whole paragraphs of about the given size."""
    check_file(path)
    builder = _BUILDERS[Path(path).suffix.lower()]
    files = glob.escape(str(Path(path).absolute()))
    if builder == "json":
        table = _load(
            path, "save it as UTF-8 with one JSON object a line", "json", data_files=files, split="train"
        )
        return _records(path, table, column)
    options = {"data_files": files, "split": "train", "keep_linebreaks": True, "encoding": "utf-8-sig"}
    table = _load(path, "save it as UTF-8", "text", **options)
    return Documents(path, table, "text", _passages(table, passage_characters), are_complete=False)


def read_dataset(name: str, config: str | None, split: str, column: str | None) -> Documents:
    fix = "check --dataset_name, --dataset_config_name and --dataset_split"
    return _records(name, _load(name, fix, name, name=config, split=split), column)


def _load(source: str, fix: str, path: str, /, **options: Any) -> datasets.Dataset:
    try:
        return datasets.load_dataset(path, **options)
    except Exception as error:  # each builder, file system and parser raises its own kinds
        cause = first_line(error.__cause__ or error)
        raise QATError(f"{source} could not be read ({cause}): {fix}.") from error


def _records(name: str, table: datasets.Dataset, column: str | None) -> Documents:
    candidates = [key for key, kind in table.features.items() if "string" in str(getattr(kind, "dtype", ""))]
    candidates += [TOKEN_COLUMN] if TOKEN_COLUMN in table.features else []
    if column is None and (len(candidates) == 1 or "text" in candidates):
        column = "text" if "text" in candidates else candidates[0]
    if column is None or column not in candidates:
        problem = f"has no text column {column!r}" if column else "has no column that is clearly its text"
        fix = (
            f"pass --text_column with one of {candidates}" if candidates else "give rows with a 'text' string"
        )
        raise QATError(f"{name} {problem}: {fix}.")
    return Documents(name, table.select_columns(column), column, range(len(table) + 1), are_complete=True)


def _passages(lines: datasets.Dataset, characters: int) -> list[int]:
    """Passages end at blank lines or, in a file that this leaves in one piece, at any line."""
    at_blank_lines, at_any_line = [0], [0]
    since_blank = since_any = 0
    texts = (line for batch in lines.iter(10_000) for line in batch["text"])
    for number, (line, following) in enumerate(pairwise(texts), 1):
        since_blank, since_any = since_blank + len(line), since_any + len(line)
        if since_blank >= characters and not line.strip() and following.strip():
            at_blank_lines.append(number)
            since_blank = 0
        if since_any >= characters:
            at_any_line.append(number)
            since_any = 0
    return [*(at_blank_lines if len(at_blank_lines) > 1 else at_any_line), len(lines)]
