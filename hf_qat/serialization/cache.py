"""The cache folder. Its entries hold the user's text and paths, so only their owner may read them."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from hf_qat.serialization.atomic import DRAFT_PREFIX, writing_to


def cache_root() -> Path:
    return Path(os.environ.get("HF_QAT_CACHE") or Path(HF_HOME, "hf_qat"))


@contextmanager
def cache_entry(target: Path) -> Iterator[Path]:
    """Yields a free path. The file or folder of files made there becomes `target`, an entry of the cache.

    Unlike a user's folder, the cache is written by several processes at once and read back unchecked. So an
    entry is flushed before it is renamed, and each writer removes the drafts of killed ones.
    """
    root = cache_root()
    with writing_to(root, "folder with HF_QAT_CACHE"):
        root.mkdir(parents=True, exist_ok=True)
        for abandoned in filter(Path.is_dir, root.glob(f"{DRAFT_PREFIX}*")):
            with suppress(OSError), _owning(abandoned):  # the lock of a living writer raises
                pass
        with _owning(root / f"{DRAFT_PREFIX}{uuid.uuid4().hex}") as scratch:
            yield (draft := private_folder(scratch) / target.name)
            for path in draft.iterdir() if draft.is_dir() else [draft]:
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
                _keep_private(path)
            _keep_private(draft)
            if target.parent != root:
                private_folder(target.parent)
            try:
                draft.replace(target)
            except OSError:
                if not target.exists():  # otherwise another process was quicker
                    raise


def private_folder(folder: Path) -> Path:
    """Makes a folder within the cache for its owner alone. The root is left as it is: it may be shared."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _keep_private(folder)
    return folder


def _keep_private(path: Path) -> None:
    with suppress(OSError):  # it may be missing, or on a file system without permissions
        path.chmod(0o700 if path.is_dir() else 0o600)


@contextmanager
def _owning(scratch: Path) -> Iterator[Path]:
    """Locks a draft's folder, and deletes it afterwards. The system frees the lock of a killed process."""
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
