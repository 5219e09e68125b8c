"""Where on the Hub a model comes from, and the upload of a saved one."""

import glob
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.repocard import metadata_load
from transformers.utils import CONFIG_NAME

from hf_qat.errors import QATError, first_line

CARD_NAME = "README.md"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_IN_CACHE = re.compile(r"models--([^/]+)/snapshots/[^/]+$")
_TOKENIZER_FILES = ("tokenizer*", "chat_template.*", "additional_chat_templates/*", "vocab.*", "merges.txt")
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class Origin:
    hub_id: str | None
    """The source itself, or its nearest ancestor on the Hub."""
    licence: dict[str, str]
    is_source: bool = False


def find_origin(source: str) -> Origin:
    """From the source's own card. What cannot be found out is left out: it must not stop a save."""
    folder = Path(source)
    if folder.is_dir():
        metadata = _metadata(folder / CARD_NAME)
        if cached := _IN_CACHE.search(folder.as_posix()):
            return Origin(cached[1].replace("--", "/"), _licence(metadata), is_source=True)
        base = metadata.get("base_model")
        base = base[0] if isinstance(base, list) and len(base) == 1 else base
        if not (isinstance(base, str) and _HUB_ID.fullmatch(base)):
            return Origin(None, _licence(metadata))
        return Origin(base, _licence(metadata) or _licence(_metadata(_hub_card(base))))
    if _HUB_ID.fullmatch(source):
        # A relative path from another machine looks like a Hub id too.
        card = _hub_card(source)
        if card or _cached(source, CONFIG_NAME):
            return Origin(source, _licence(_metadata(card)), is_source=True)
    return Origin(None, {})


class HubRepository:
    """Making one creates the repository, which shows early whether the user may write to it."""

    def __init__(self, name: str, token: str | bool | None = None, private: bool | None = None) -> None:
        self._api = HfApi(token=token)
        try:
            self.name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
            self._api.auth_check(self.name, write=True)
        except Exception as error:  # the client's HTTP library has kinds of its own
            raise QATError(
                f"Cannot push to {name} ({first_line(error)}): run `hf auth login`, or use another name."
            ) from error

    def upload(
        self,
        folder: Path,
        names: Iterable[str],
        message: str | None = None,
        revision: str | None = None,
        create_pr: bool | None = None,
    ) -> None:
        """Uploads the named files and the tokenizer's, and removes the weights of an earlier upload.

        If it fails or is interrupted, the error gives the command that does the same again.
        """
        found = (file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file())
        wanted = sorted({*names, *(file.relative_to(folder).as_posix() for file in found)})
        patterns = [glob.escape(name) + ("/*" if (folder / name).is_dir() else "") for name in wanted]
        try:
            if revision is not None and not revision.startswith("refs/pr"):
                self._api.create_branch(self.name, branch=revision, exist_ok=True)
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                allow_patterns=patterns,
                delete_patterns=list(_WEIGHT_FILES),
                commit_message=message or "Upload model",
                revision=revision,
                create_pr=create_pr,
            )
        except (Exception, KeyboardInterrupt) as error:
            retry = ["hf", "upload", self.name, str(folder), "."]
            retry += [f"--include={pattern}" for pattern in patterns]
            retry += [f"--delete={pattern}" for pattern in _WEIGHT_FILES]
            retry += [f"--revision={revision}"] * bool(revision) + ["--create-pr"] * bool(create_pr)
            cause = (
                "was interrupted" if isinstance(error, KeyboardInterrupt) else f"failed ({first_line(error)})"
            )
            raise QATError(f"The model is saved, but its upload {cause}: run {shlex.join(retry)}") from error


def _cached(hub_id: str, name: str) -> Path | None:
    file = try_to_load_from_cache(hub_id, name)
    return Path(file) if isinstance(file, str) else None


@cache
def _hub_card(hub_id: str) -> Path | None:
    try:
        return _cached(hub_id, CARD_NAME) or Path(hf_hub_download(hub_id, CARD_NAME, etag_timeout=5))
    except Exception:  # offline, private or without a card
        return None


def _metadata(card: Path | None) -> dict[str, Any]:
    try:
        return (card and metadata_load(card)) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def _licence(metadata: dict[str, Any]) -> dict[str, str]:
    values = {key: metadata.get(key) for key in ("license", "license_name", "license_link")}
    firsts = {key: value[0] if isinstance(value, list) and value else value for key, value in values.items()}
    return {key: value for key, value in firsts.items() if isinstance(value, str)}
