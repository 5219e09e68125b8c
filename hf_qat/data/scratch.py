"""How an entry gets into the cache: whole or not at all, and for its owner alone."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from hf_qat.errors import QATError, first_line
from hf_qat.formats.cache_folder import cache_root, keep_private, private_folder

_PREFIX = ".writing-"


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Yields a path to make a file or a folder of files at, which then becomes `target`."""
    root = cache_root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(root)
        with _owning(root / f"{_PREFIX}{uuid.uuid4().hex}") as scratch:
            private_folder(scratch)
            yield (made := scratch / target.name)
            for path in made.iterdir() if made.is_dir() else [made]:
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
                keep_private(path)
            keep_private(made)
            if target.parent != root:
                private_folder(target.parent)
            try:
                made.replace(target)
            except OSError:
                if not target.exists():  # otherwise another process was quicker
                    raise
    except OSError as error:
        raise QATError(
            f"{root} cannot be written ({error.strerror or first_line(error)}): "
            "free some space, or set HF_QAT_CACHE to another folder."
        ) from error


@contextmanager
def _owning(scratch: Path) -> Iterator[Path]:
    """The system lets go of the lock when its process dies, which is how others know that it has."""
    lock = scratch.with_name(f"{scratch.name}.lock")
    held = FileLock(lock, timeout=0)
    held.acquire()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        held.release()
        with suppress(OSError):
            lock.unlink()


def _remove_abandoned(root: Path) -> None:
    for scratch in filter(Path.is_dir, root.glob(f"{_PREFIX}*")):
        with suppress(OSError), _owning(scratch):  # a lock that is held raises one
            pass
