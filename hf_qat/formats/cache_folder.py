"""Where the caches are. They hold the user's text and paths, so only their owner may read them."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub.constants import HF_HOME


def cache_root() -> Path:
    return Path(os.environ.get("HF_QAT_CACHE") or Path(HF_HOME, "hf_qat"))


def private_folder(folder: Path) -> Path:
    """Makes or closes an entry of the cache. The root is left as it is, since it may be a shared folder."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    keep_private(folder)
    return folder


def keep_private(path: Path) -> None:
    with suppress(OSError):  # it may be missing, or on a file system without permissions
        path.chmod(0o700 if path.is_dir() else 0o600)
