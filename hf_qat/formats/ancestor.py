"""What a saved model says of the float model that it descends from: no local path and no secret."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from hf_qat.errors import QATError
from hf_qat.formats.cache_folder import cache_entry, cache_root

SOURCE_KEY = "source"
"""Its key in the manifest's settings."""
_PLACES = "sources"


@dataclass(frozen=True)
class Ancestor:
    name: str
    """A Hub id, or the last part of a local folder."""
    revision: str | None = None
    """The commit of a Hub model."""
    subfolder: str = ""
    variant: str | None = None
    digest: str | None = None
    """Of a local model's config and weights, by which it is found again."""
    has_own_code: bool = False
    descends_from: str | None = None
    """The Hub model that a local one's card names as its base."""
    licence: dict[str, str] = field(default_factory=dict)

    @property
    def hub_id(self) -> str | None:
        """Its own, or that of its nearest ancestor on the Hub."""
        return self.name if self.revision else self.descends_from

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Ancestor":
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})


def remember_place(digest: str, folder: Path) -> None:
    """Notes in the user's own cache where a local model is. Without the note, it has to be named."""
    with suppress(QATError), cache_entry(cache_root() / _PLACES / digest) as note:
        note.write_bytes(os.fsencode(folder))


def remembered_places(digest: str) -> list[Path]:
    note = cache_root() / _PLACES / digest
    return [Path(os.fsdecode(note.read_bytes()))] if digest.isalnum() and note.is_file() else []
