"""The record of the files that we wrote. It decides what a save or a push may replace, delete or upload."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_qat.errors import QATError
from hf_qat.formats.folder import CARD_NAME, json_bytes, read_json, read_metadata
from hf_qat.formats.manifest import MANIFEST_KEY
from hf_qat.formats.side_files import TOKENIZER, kind_of, kinds_defined_by

RECORD_NAME = "hf_qat_files.json"
REPORT_NAME = "report.html"
_SEALED = re.compile(r"(.*)<!-- Written by hf_qat, [^\n]*: (\w{12}) -->\n", re.DOTALL)
_TOKENIZER_OF_FIRST_RELEASE = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


class Place(Protocol):
    """A folder, or a branch of a Hub repository."""

    def has(self, name: str) -> bool: ...

    def path(self, name: str) -> Path:
        """A local copy of the file."""

    def digest(self, name: str) -> str: ...


@dataclass(frozen=True)
class Changes:
    write: list[str]
    delete: list[str]
    kept: list[str]
    """The user's files, which stay in the place of ours."""
    record: dict[str, str]
    """The SHA-256 of each file as we wrote it. One that differs has been edited since."""

    def record_bytes(self) -> bytes:
        return json_bytes({"sha256": self.record})


def plan_changes(place: Place, new: Mapping[str, str], base_model: str | None = None) -> Changes:
    """What it takes to put files with these digests there. With a config, they replace the earlier model.

    Its weights and configs are overwritten, as by any save. All else that is not ours stays.
    """
    earlier = read_record(place, base_model)

    def is_theirs(name: str) -> bool:
        if not place.has(name) or (name == CARD_NAME and _is_blank_card(place.path(name))):
            return False
        return place.digest(name) not in (earlier.get(name), new.get(name))

    their_kinds = kinds_defined_by(is_theirs)

    def stays(name: str) -> bool:
        return kind_of(name) in their_kinds or is_theirs(name)

    may_stay = (name for name in new if kind_of(name) or name in (CARD_NAME, REPORT_NAME))
    kept = sorted(filter(stays, may_stay))
    write = [name for name in new if name not in kept]
    written = {name: new[name] for name in write}
    if CONFIG_NAME not in new:
        return Changes(write, [], kept, {**earlier, **written})

    stale = [name for name in earlier if name not in new and place.has(name) and not stays(name)]
    # Under the same config, the weights of other variants still load.
    variants, is_alike = set(map(_variant, new)), earlier.get(CONFIG_NAME) == new[CONFIG_NAME]
    spared = [name for name in stale if is_alike and _variant(name) not in variants]
    delete = [name for name in stale if name not in spared]
    shadows = [ADAPTER_CONFIG_NAME, *[SAFE_WEIGHTS_NAME] * (SAFE_WEIGHTS_INDEX_NAME in new)]
    refuse_shadows(place, [name for name in shadows if name not in delete and name not in new])
    lasting = {name: digest for name, digest in earlier.items() if name in (*kept, *spared)}
    return Changes(write, delete, kept, {**lasting, **written})


def holds_trainers_card(place: Place) -> bool:
    """One that a trainer generated for another model. As with float models, the next trainer replaces it."""
    if not place.has(CARD_NAME) or CARD_NAME in read_record(place):
        return False
    tags = read_metadata(place.path(CARD_NAME)).get("tags")
    return isinstance(tags, list) and "generated_from_trainer" in tags


def refuse_shadows(place: Place, names: list[str]) -> None:
    if found := list(filter(place.has, names)):
        raise QATError(
            f"{place} holds {found[0]}, which hf_qat did not write and which transformers would load with "
            "or instead of the new model: remove that file, or choose another place."
        )


def read_record(place: Place, base_model: str | None = None) -> dict[str, str]:
    """`base_model` is that of the model about to be saved, if there is one."""
    if not place.has(RECORD_NAME):
        return {name: place.digest(name) for name in _of_first_release(place, base_model) if place.has(name)}
    record = _json(place, RECORD_NAME).get("sha256")
    return {name: record[name] for name in record if _is_inside(name)} if isinstance(record, dict) else {}


def _of_first_release(place: Place, base_model: str | None) -> list[str]:
    """The files that a release without records wrote, as far as they show it."""
    manifest = (_json(place, CONFIG_NAME).get("quantization_config") or {}).get(MANIFEST_KEY)
    run = _json(place, "run.json")
    if not manifest and "command" not in run:
        return []
    shards = _json(place, SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {}).values()
    names = [CONFIG_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, *shards]
    names += [name for name in run.get("files", []) if name != CARD_NAME and kind_of(name) != TOKENIZER]
    for export in run.get("exports", []):
        names += [f"{export}/{file.name}" for file in place.path(export).glob("*")]
    if base_model and Path((manifest or {}).get("base_model") or "").name != Path(base_model).name:
        names += _TOKENIZER_OF_FIRST_RELEASE  # it came with another model
    sealed = place.has(CARD_NAME) and _SEALED.fullmatch(place.path(CARD_NAME).read_text("utf-8", "replace"))
    if sealed and hashlib.sha256(sealed[1].encode()).hexdigest().startswith(sealed[2]):
        names.append(CARD_NAME)
    return list(filter(_is_inside, names))


def _variant(name: str) -> str | None:
    """Of a weight file, and empty for the usual one. None for other files."""
    found = re.fullmatch(r"model(?:\.(.+?))?(?:-\d+-of-\d+)?\.safetensors(?:\.index(?:\.(.+))?\.json)?", name)
    return (found[1] or found[2] or "") if found else None


def _is_blank_card(card: Path) -> bool:
    """Pushing a tokenizer to a new repository leaves transformers' form there, with nothing filled in."""
    words = card.read_text("utf-8", "replace")
    if not (
        remark := re.search(r"^.*This model card has been automatically generated\.$", words, re.MULTILINE)
    ):
        return False
    form = ModelCard.from_template(ModelCardData(), model_description=remark[0])
    return words.partition("\n---\n")[2].strip() == form.text.strip()


def _json(place: Place, name: str) -> dict[str, Any]:
    try:
        return read_json(place.path(name)) if place.has(name) else {}
    except QATError:  # somebody else's file, which vouches for nothing
        return {}


def _is_inside(name: str) -> bool:
    """A record may come with a downloaded folder."""
    return not Path(name).anchor and ".." not in Path(name).parts
