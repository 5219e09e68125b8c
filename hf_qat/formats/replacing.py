"""Puts new files into a folder: all of them or none, and never in the place of the user's."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from transformers.utils import CONFIG_NAME

from hf_qat.formats.folder import digest_of, give_usual_permissions
from hf_qat.formats.record import RECORD_NAME, plan_changes
from hf_qat.log import logger


@dataclass(frozen=True)
class LocalFolder:
    folder: Path

    def __str__(self) -> str:
        return str(self.folder)

    def has(self, name: str) -> bool:
        return self.path(name).is_file()

    def names(self) -> list[str]:
        return [file.name for file in self.folder.glob("*") if file.is_file()]

    def path(self, name: str) -> Path:
        return self.folder / name

    def digest(self, name: str) -> str:
        return digest_of([self.path(name)])


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all of them are written."""
    with _scratch_in(folder) as scratch:
        yield scratch
        move_files(scratch, folder)


def move_files(draft: Path, folder: Path, outdated: Sequence[str] = ()) -> None:
    """The config leaves first and arrives last, so that a folder caught in between is no model.

    `outdated` are the caller's own notes on the earlier model, which go with it.
    """
    new = {name: digest_of([draft / name]) for name in visible_files(draft) if name != RECORD_NAME}
    changes = plan_changes(LocalFolder(folder), LocalFolder(draft), new)
    for name, content in changes.made.items():
        (draft / name).unlink(missing_ok=True)  # it may be a link to another folder's
        (draft / name).write_bytes(content)
    arriving = sorted([*changes.write, *changes.made], key=lambda name: name == CONFIG_NAME)
    leaving = [*outdated, *[CONFIG_NAME] * (CONFIG_NAME in new), *changes.delete]
    with _undoable(folder, list({*arriving, *leaving})):
        for name in leaving:
            (folder / name).unlink(missing_ok=True)
        for name in arriving:
            if name.endswith(".safetensors"):
                give_usual_permissions(draft / name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
    for inner in {(folder / name).parent for name in changes.delete} - {folder}:
        with suppress(OSError):  # it holds other files
            inner.rmdir()
    if theirs := [name for name in changes.kept if (folder / name).exists()]:
        logger.info("Kept your %s in %s.", ", ".join(theirs), folder)


def visible_files(folder: Path) -> list[str]:
    """At any depth, without scratch folders and other hidden names."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return sorted(name.as_posix() for name in names if not any(part.startswith(".") for part in name.parts))


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@contextmanager
def _undoable(folder: Path, names: list[str]) -> Iterator[None]:
    """Restores these files if the block fails, as it does on Windows for a file that is still mapped."""
    with _scratch_in(folder) as scratch:
        copies = {name: scratch / str(index) for index, name in enumerate(names) if (folder / name).is_file()}
        for name, copy in copies.items():
            link_or_copy(folder / name, copy)
        try:
            yield
        except BaseException:
            for name in sorted(names, key=lambda name: name == CONFIG_NAME):
                with suppress(OSError):  # the file that could not be replaced is still the earlier one
                    copies[name].replace(folder / name) if name in copies else (folder / name).unlink()
            raise


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)
