"""Write-then-rename: a file or a folder's files are drafted on the same disk, and arrive whole or not."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from transformers.utils import CONFIG_NAME

from hf_qat.errors import QATError, first_line
from hf_qat.log import logger
from hf_qat.serialization.folder import digest_of
from hf_qat.serialization.record import RECORD_NAME, LocalFolder, plan_changes

DRAFT_PREFIX = ".writing-"


@contextmanager
def atomic_file(target: Path, option: str = "folder") -> Iterator[Path]:
    """Yields a free path. The file that the block makes there replaces `target` if the block succeeds.

    A failed write is a `QATError` that tells the user to choose another `option`, such as "--output".
    """
    with writing_to(target, option), _scratch_near(target.parent, option) as scratch:
        yield (draft := scratch / target.name)
        _publish(draft, target)


@contextmanager
def atomic_folder(folder: Path, option: str = "folder", outdated: Sequence[str] = ()) -> Iterator[Path]:
    """Yields an empty folder, whose files all move into `folder` if the block succeeds.

    `plan_changes` decides which of the files already there are replaced, deleted or kept as the user's. The
    `outdated` ones are deleted besides. `option` is as for `atomic_file`.
    """
    with writing_to(folder, option), _scratch_near(folder, option) as draft:
        yield draft
        _move_files(draft, folder, outdated)


@contextmanager
def writing_to(place: Path, option: str = "folder") -> Iterator[None]:
    """Turns a failed write, such as one to a full disk, into a `QATError` that names `place`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise QATError(
            f"{place} cannot be written ({getattr(error, 'strerror', None) or first_line(error)}): "
            f"make room, close what has its files open, or choose another {option}. "
            "What was saved before is intact."
        ) from error


def remove_drafts(folder: Path) -> None:
    """Deletes what killed writers left in `folder`. The caller must be the only one that writes there."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)


def nearest_existing(path: Path) -> Path:
    """`path` if it exists, and otherwise the closest of its parents that does."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def give_usual_permissions(file: Path) -> None:
    """Applies the umask: safetensors writes files for their owner alone, which a server cannot read."""
    probe = file.with_name(f".{file.name}.mode")
    with suppress(OSError):  # some file systems have no permissions
        probe.touch()
        shutil.copymode(probe, file)
    probe.unlink(missing_ok=True)


def _move_files(draft: Path, folder: Path, outdated: Sequence[str]) -> None:
    """The config leaves first and arrives last, so that a folder caught in between passes for no model."""
    names = sorted(file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file())
    visible = (name for name in names if not any(part.startswith(".") for part in name.split("/")))
    new = {name: digest_of([draft / name]) for name in visible if name != RECORD_NAME}
    changes = plan_changes(LocalFolder(folder), LocalFolder(draft), new)
    for name, content in changes.made.items():
        (draft / name).unlink(missing_ok=True)  # it may be a link to another folder's
        (draft / name).write_bytes(content)
    arriving = sorted([*changes.write, *changes.made], key=lambda name: name == CONFIG_NAME)
    leaving = [*outdated, *[CONFIG_NAME] * (CONFIG_NAME in new), *changes.delete]
    with _undoable(folder, {*arriving, *leaving}, scratch=draft):
        for name in leaving:
            (folder / name).unlink(missing_ok=True)
        for name in arriving:
            _publish(draft / name, folder / name)
    for inner in {(folder / name).parent for name in changes.delete} - {folder}:
        with suppress(OSError):  # it holds other files
            inner.rmdir()
    if theirs := [name for name in changes.kept if (folder / name).exists()]:
        logger.info("Kept your %s in %s.", ", ".join(theirs), folder)


def _publish(draft: Path, target: Path) -> None:
    if target.suffix == ".safetensors":
        give_usual_permissions(draft)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(target)


@contextmanager
def _undoable(folder: Path, names: set[str], scratch: Path) -> Iterator[None]:
    """Restores these files if the block fails, as it does on Windows for a file that is still mapped."""
    copies = {name: scratch / f".{index}" for index, name in enumerate(names) if (folder / name).is_file()}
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
def _scratch_near(folder: Path, option: str) -> Iterator[Path]:
    """A hidden folder on the disk of `folder`, which is not created: a failed write leaves nothing behind."""
    if not (place := nearest_existing(folder)).is_dir():
        raise QATError(f"{place} is a file: choose another {option}.")
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=place, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)
