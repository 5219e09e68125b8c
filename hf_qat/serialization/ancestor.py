"""The float model that a saved model descends from: how it is named without a path, and found again."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from transformers.utils import cached_file

from hf_qat.errors import QATError
from hf_qat.serialization.cache import cache_entry, cache_root
from hf_qat.serialization.folder import CARD_NAME, read_card_data

SOURCE_KEY = "source"
"""The key of the `Ancestor` in a manifest's settings."""
_NOTES = "sources"
"""The cache's folder that has, under the digest of each local ancestor, its path."""
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})(?:/(.+))?$")


@dataclass(frozen=True)
class Ancestor:
    """What a saved model records of its float ancestor. It holds no local path and no secret."""

    name: str
    """A Hub id, or the last part of a local folder."""
    revision: str | None = None
    """The commit of a Hub model."""
    subfolder: str = ""
    variant: str | None = None
    digest: str | None = None
    """The SHA-256 of a local model's config and weights, by which it is found again."""
    has_own_code: bool = False
    descends_from: str | None = None
    """The Hub model that a local one's card names as its base."""
    licence: dict[str, str] = field(default_factory=dict)
    is_copy: bool = False
    """Whether that card calls the local model a quantized copy of its base, as a float export's does."""

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Ancestor":
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})

    @property
    def hub_id(self) -> str | None:
        """Its own Hub id, or that of its nearest ancestor on the Hub."""
        return self.name if self.revision else self.descends_from

    def in_folder(self, root: Path, card: ModelCardData, identity: Callable[[], str]) -> "Ancestor":
        """This model, which was opened from the local folder `root`, named without that path."""
        if cached := _IN_HUB_CACHE.search((root / self.subfolder).as_posix()):
            name, commit, subfolder = cached.groups("")
            return replace(self, name=name.replace("--", "/"), revision=commit, subfolder=subfolder)
        digest = identity()
        with suppress(QATError), cache_entry(cache_root() / _NOTES / digest) as note:
            note.write_bytes(os.fsencode(root))  # without the note, the user may have to name the folder
        local, base = replace(self, name=root.resolve().name, digest=digest), card.base_model
        base = base[0] if isinstance(base, list) and len(base) == 1 else base
        if not (isinstance(base, str) and _HUB_ID.fullmatch(base)) or Path(base).exists():
            return local
        is_copy = card.get("base_model_relation") == "quantized"
        return replace(local, descends_from=base, licence=self.licence or _hub_licence(base), is_copy=is_copy)

    def places(self, near: Path) -> list[str | Path]:
        """Where to look for it: on the Hub, or else where it was, in `near` and in the working directory."""
        if self.digest is None:
            return [self.name] if self.revision else []
        note = cache_root() / _NOTES / self.digest
        noted = [Path(os.fsdecode(note.read_bytes()))] if self.digest.isalnum() and note.is_file() else []
        return [*noted, near / self.name, Path.cwd() / self.name]


def licence_of(card: ModelCardData) -> dict[str, str]:
    """The fields of a card's front matter that state its licence."""
    values = {key: card.get(key) for key in ("license", "license_name", "license_link")}
    firsts = {key: value[0] if isinstance(value, list) and value else value for key, value in values.items()}
    return {key: value for key, value in firsts.items() if isinstance(value, str)}


def _hub_licence(hub_id: str) -> dict[str, str]:
    try:
        return licence_of(read_card_data(Path(cached_file(hub_id, CARD_NAME))))
    except OSError:  # offline, private or without a card
        return {}
