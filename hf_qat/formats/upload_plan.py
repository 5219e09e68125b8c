"""Decides which files a push of a saved model adds, deletes and keeps."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hf_qat.formats.card import added_tags, tagged
from hf_qat.formats.folder import CARD_NAME
from hf_qat.formats.public import without_private
from hf_qat.formats.record import (
    RECORD_NAME,
    LocalFolder,
    Place,
    holds_trainers_card,
    is_card,
    plan_changes,
    read_record,
)
from hf_qat.formats.side_files import kind_of, kinds_defined_by, names_of_kind

Contents = Mapping[str, Path | bytes]
_EDITED = "edited "
"""Marks the digest of a card that its user edited in the folder. Only another edit replaces it."""


@dataclass(frozen=True)
class Upload:
    """A saved model's folder, with what else goes to the Hub and transformers' options for a push."""

    folder: Path
    commit_message: str | None = None
    commit_description: str | None = None
    create_pr: bool | None = None
    tags: Sequence[str] = ()
    written: Mapping[str, bytes] = field(default_factory=dict)
    """Our card and side files, for where the folder holds the user's under their names."""
    of_trainer: Contents | None = None
    """The other files of a `Trainer`, which replace whatever has their names."""


@dataclass(frozen=True)
class Commit:
    """The changes that one commit makes to a repository."""

    additions: Contents
    deletions: list[str]
    kept: list[str]
    """The user's files on the Hub, which stay in the place of ours."""


def plan_commit(upload: Upload, branch: Place) -> Commit:
    """The commit that brings the files in the folder's record to `branch`, without their private parts."""
    folder = LocalFolder(upload.folder)
    ours = {name: digest for name, digest in read_record(folder).items() if folder.has(name)}
    # A tokenizer or processor that the user saved beside the model is the one that goes with it.
    their_kinds = kinds_defined_by(lambda name: folder.has(name) and folder.digest(name) != ours.get(name))
    contents: dict[str, Path | bytes] = {name: folder.path(name) for name in ours}
    for name, content in upload.written.items():
        if name not in ours and kind_of(name) not in their_kinds:
            contents[name], ours[name] = content, _digest(content)

    for name, local in contents.items():
        if isinstance(public := without_private(name, local), bytes) and public is not local:
            contents[name], ours[name] = public, _digest(public)

    replaceable = [CARD_NAME] * (upload.of_trainer is not None and holds_trainers_card(branch))
    for name in filter(is_card, contents):
        text = card.read_bytes() if isinstance(card := contents[name], Path) else card
        if _digest(text) != ours[name]:
            ours[name] = _EDITED + _digest(text)
            if branch.has(name) and read_record(branch).get(name) == _EDITED + branch.digest(name):
                replaceable.append(name)
        elif name == CARD_NAME:
            earlier = added_tags(branch.path(name)) if branch.has(name) else []
            contents[name] = text = tagged(text.decode(), [*earlier, *upload.tags]).encode()
            ours[name] = _digest(text)

    changes = plan_changes(branch, folder, ours, replaceable)
    additions = {name: contents[name] for name in changes.write} | dict(changes.made)
    if CARD_NAME in changes.kept and set(upload.tags) - set(added_tags(branch.path(CARD_NAME))):
        additions[CARD_NAME] = tagged(branch.path(CARD_NAME).read_text("utf-8"), upload.tags).encode()
    additions |= {
        name: folder.path(name) for kind in their_kinds for name in names_of_kind(upload.folder, kind)
    }
    additions |= {name: without_private(name, each) for name, each in (upload.of_trainer or {}).items()}
    additions[RECORD_NAME] = changes.made[RECORD_NAME]
    return Commit(
        additions,
        deletions=[name for name in changes.delete if name not in additions],
        kept=[name for name in changes.kept if name not in additions and branch.has(name)],
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
