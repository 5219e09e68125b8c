"""Finds the files behind a path, folder, glob or zip, and opens them whether compressed or not."""

import bz2
import glob
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow
from datasets.utils.extract import Extractor

from hf_qat.data.tally import Tally
from hf_qat.errors import QATError, first_line

_KINDS = {
    **dict.fromkeys(["txt", "text", "md"], "text"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "csv"),
    "parquet": "parquet",
    "arrow": "arrow",
}
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys(["gz", "gzip"], gzip.open),
    **dict.fromkeys(["zst", "zstd"], partial(pyarrow.CompressedInputStream, compression="zstd")),
    "lz4": partial(pyarrow.CompressedInputStream, compression="lz4"),
    "bz2": bz2.open,
    "xz": lzma.open,
}
_UNREAD = {
    **dict.fromkeys(["xlsx", "xls", "ods"], "save it as CSV"),
    **dict.fromkeys(["pdf", "doc", "docx", "odt", "rtf"], "save it as plain text"),
    **dict.fromkeys(["tar", "tgz", "7z", "rar"], "unpack it and give the folder"),
    **dict.fromkeys(["pkl", "pickle", "pt", "npy", "npz"], "save its rows as JSONL or Parquet"),
}
_ABOUT_THE_DATA = ("readme", "license", "licence")


@dataclass(frozen=True)
class DataFile:
    path: Path
    member: str | None = None
    """Its name inside the zip at `path`."""

    @property
    def name(self) -> str:
        return str(self.path if self.member is None else self.path / self.member)

    @property
    def kind(self) -> str | None:
        """The format that the suffix names, if any. In `a.csv.txt` and `a.jsonl.1`, the one before it."""
        kinds = [_KINDS[suffix] for suffix in _suffixes(self.name)[-2:] if suffix in _KINDS]
        return next((kind for kind in reversed(kinds) if kind != "text"), "text" if kinds else None)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file, decompressed as it is read."""
        with _reading(self.name), ExitStack() as stack:
            if self.member is None:
                # By its signature, since a browser may unpack a download and keep the name.
                compression = Extractor.infer_extractor_format(self.path)
                stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            else:
                compression = self.member.rpartition(".")[2].lower()
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                stream = stack.enter_context(archive.open(self.member))
            decompress = _DECOMPRESSORS.get(compression or "")
            yield stack.enter_context(decompress(stream)) if decompress else stream


def find_files(name: str, tally: Tally) -> list[DataFile]:
    path = Path(name).expanduser()
    if path.is_file():
        files = _unpacked(path, tally)
    elif path.is_dir():
        inside = (each for each in sorted(path.rglob("*")) if not _is_hidden(each.relative_to(path)))
        found = [file for each in inside if each.is_file() for file in _unpacked(each, tally)]
        files = _data_among(found, name, tally)
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for each in matches if each.is_file() for file in _unpacked(each, tally)]
    if not files:
        raise QATError(f"The file {name} does not exist: check the path.")
    for file in files:
        if (suffix := "".join(_suffixes(file.name)[-1:])) in _UNREAD:
            raise QATError(f"{file.name} is a .{suffix} file, which is not read: {_UNREAD[suffix]}.")
    return files


def _unpacked(path: Path, tally: Tally) -> list[DataFile]:
    if _suffixes(path.name)[-1:] != ["zip"]:
        return [DataFile(path)]
    with _reading(str(path)), zipfile.ZipFile(path) as archive:
        names = sorted(each.filename for each in archive.infolist() if not each.is_dir())
    files = [DataFile(path, name) for name in names if not _is_hidden(PurePath(name))]
    return files if len(files) == 1 else _data_among(files, str(path), tally)


def _data_among(files: list[DataFile], folder: str, tally: Tally) -> list[DataFile]:
    data = []
    for file in files:
        if file.kind is None or Path(file.name).stem.lower() in _ABOUT_THE_DATA:
            tally.count("file(s) skipped as not data", file.name)
        else:
            data.append(file)
    kinds = sorted({str(file.kind) for file in data})
    if len(kinds) != 1:
        held = f"{' and '.join(kinds)} files" if kinds else "no text, JSON, CSV or Parquet files"
        raise QATError(f"{folder} holds {held}: choose the files with a glob, such as 'folder/**/*.txt'.")
    return data


def _suffixes(name: str) -> list[str]:
    parts = (part.strip() for part in Path(name).name.lower().split(".")[1:])
    return [part for part in parts if part not in _DECOMPRESSORS]


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise QATError(f"{name} cannot be unzipped ({first_line(error)}): unpack it first.") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        cause = first_line(error)
        raise QATError(f"{name} cannot be read ({cause}): check that it is whole and readable.") from error
