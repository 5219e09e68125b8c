"""The record of the files that we wrote. It decides what a save or a push may replace, delete or upload."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)

from hf_qat.errors import QATError
from hf_qat.serialization.folder import CARD_NAME, digest_of, json_bytes, read_card_data, read_json
from hf_qat.serialization.manifest import MANIFEST_KEY
from hf_qat.serialization.side_files import (
    SETTINGS,
    TOKENIZER,
    TOKENIZER_NAME,
    is_vocabulary,
    kind_of,
    kinds_defined_by,
)
from hf_qat.serialization.weight_files import WeightFiles

RECORD_NAME = "hf_qat_files.json"
REPORT_NAME = "report.html"
_SEALED = re.compile(r"(.*)<!-- Written by hf_qat, [^\n]*: (\w{12}) -->\n", re.DOTALL)
_GPTQ_OF_FIRST_RELEASE = (
    *(CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, "quantize_config.json"),
    *(TOKENIZER_NAME, "tokenizer_config.json", "chat_template.jinja"),
)


class LocalFolder:
    """The files of a model's folder, by their names within it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return str(self.folder)

    def has(self, name: str) -> bool:
        return self.path(name).is_file()

    def names(self) -> list[str]:
        """The names of the files at its root."""
        return [file.name for file in self.folder.glob("*") if file.is_file()]

    def path(self, name: str) -> Path:
        return self.folder / name

    def digest(self, name: str) -> str:
        """The file's SHA-256."""
        return digest_of([self.path(name)])


@dataclass(frozen=True)
class Changes:
    """What a save or a push does to the files of a place, by their names."""

    write: list[str]
    delete: list[str]
    kept: list[str]
    """The user's files, which stay in the place of ours."""
    made: dict[str, bytes]
    """Files to write that the draft lacks, such as the new record."""


def plan_changes(
    place: LocalFolder, draft: LocalFolder, new: Mapping[str, str], replaceable: Collection[str] = ()
) -> Changes:
    """The changes that put the files of `draft`, whose digests are `new`, into `place`.

    With a config, they replace the earlier model, whose weights and configs are overwritten as by any save.
    All else that is not ours stays, unless it is `replaceable`.
    """
    earlier, is_model = read_record(place), CONFIG_NAME in new
    if is_model and _holds_another_models_tokenizer(place, draft):
        replaceable = [*replaceable, *SETTINGS, *filter(kind_of, new)]
    earlier |= {name: place.digest(name) for name in replaceable if place.has(name)}

    def is_theirs(name: str) -> bool:
        if not place.has(name) or (name == CARD_NAME and _is_blank_card(place.path(name))):
            return False
        return place.digest(name) not in (earlier.get(name), new.get(name))

    their_kinds = kinds_defined_by(is_theirs)

    def stays(name: str) -> bool:
        return kind_of(name) in their_kinds or is_theirs(name)

    editable = (name for name in new if kind_of(name) or is_card(name) or name == REPORT_NAME)
    kept = sorted(filter(stays, editable))
    written = {name: digest for name, digest in new.items() if name not in kept}
    if not is_model:
        return Changes(list(written), [], kept, {RECORD_NAME: json_bytes({"sha256": earlier | written})})

    made = _index_beside_their_shards(place, draft, new, earlier)
    stale = [name for name in earlier if name not in {*new, *made} and place.has(name) and not stays(name)]
    # Under the same config, the weights of other variants still load.
    variants, is_alike = set(map(_variant, new)), earlier.get(CONFIG_NAME) == new[CONFIG_NAME]
    spared = [name for name in stale if is_alike and _variant(name) not in variants]
    delete = [name for name in stale if name not in spared]
    shadows = [ADAPTER_CONFIG_NAME, *[SAFE_WEIGHTS_NAME] * (SAFE_WEIGHTS_INDEX_NAME in new)]
    refuse_shadows(place, [name for name in shadows if name not in delete and name not in new])
    if TOKENIZER not in their_kinds and TOKENIZER_NAME not in new:
        refuse_shadows(place, list(filter(is_vocabulary, kept)))
    record = {name: digest for name, digest in earlier.items() if name in (*kept, *spared)} | written
    record |= {name: digest_of([content]) for name, content in made.items()}
    return Changes(list(written), delete, kept, {**made, RECORD_NAME: json_bytes({"sha256": record})})


def is_card(name: str) -> bool:
    """Whether a file is the model's card, or that of an export in a folder within the model's."""
    return name.rpartition("/")[2] == CARD_NAME


def holds_trainers_card(place: LocalFolder) -> bool:
    """Whether a `Trainer` generated the card for another model. As usual, the next trainer replaces it."""
    if not place.has(CARD_NAME) or CARD_NAME in read_record(place):
        return False
    return "generated_from_trainer" in (read_card_data(place.path(CARD_NAME)).tags or ())


def refuse_shadows(place: LocalFolder, names: list[str]) -> None:
    """Refuses a place that holds one of these files, which would shadow the new model's."""
    if found := list(filter(place.has, names)):
        raise QATError(
            f"{place} holds {found[0]}, which hf_qat did not write and which transformers would load with "
            "or instead of the new model: remove that file, or choose another place."
        )


def read_record(place: LocalFolder) -> dict[str, str]:
    """The SHA-256 of each file that hf_qat wrote to the place, as it was written."""
    if not place.has(RECORD_NAME):
        return {name: place.digest(name) for name in _of_first_release(place) if place.has(name)}
    record = _json(place, RECORD_NAME).get("sha256")
    return {name: record[name] for name in record if _is_inside(name)} if isinstance(record, dict) else {}


def _holds_another_models_tokenizer(place: LocalFolder, draft: LocalFolder) -> bool:
    """Whether the tokenizer belongs to the model being replaced. A user's edit would keep the vocabulary."""
    theirs, ours = (Path(_manifest(each).get("base_model") or "").name for each in (place, draft))
    if not place.has(CONFIG_NAME) or (ours and ours == theirs):
        return False
    if _manifest(place) and not place.has(RECORD_NAME):  # the first release copied it from its source
        return True
    earlier, new = (  # without added tokens
        _json(each, TOKENIZER_NAME).get("model", {}).get("vocab") or _json(each, "vocab.json")
        for each in (place, draft)
    )
    return bool(earlier and new) and earlier != new


def _index_beside_their_shards(
    place: LocalFolder, draft: LocalFolder, new: Collection[str], earlier: Collection[str]
) -> dict[str, bytes]:
    """A new index for a folder that keeps the user's old shards: servers follow it before a single file."""
    shards = [name for name in place.names() if _variant(name) == "" and "-of-" in name]
    if not (SAFE_WEIGHTS_NAME in new and set(shards) - set(earlier) and place.has(SAFE_WEIGHTS_INDEX_NAME)):
        return {}
    keys = WeightFiles([draft.path(SAFE_WEIGHTS_NAME)]).specs
    index = {"metadata": {}, "weight_map": dict.fromkeys(keys, SAFE_WEIGHTS_NAME)}
    return {SAFE_WEIGHTS_INDEX_NAME: json_bytes(index)}


def _manifest(place: LocalFolder) -> dict[str, Any]:
    return (_json(place, CONFIG_NAME).get("quantization_config") or {}).get(MANIFEST_KEY) or {}


def _of_first_release(place: LocalFolder) -> list[str]:
    """The files that hf_qat wrote to a place that has no record, as far as their contents show it."""
    manifest = _manifest(place)
    if not manifest and "command" not in _json(place, "run.json"):
        return []
    shards = _json(place, SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {}).values()
    names = [CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, *shards]
    recipe = manifest.get("settings", {}).get("recipe", {}) if manifest else {"target": []}
    names += [REPORT_NAME] * bool(recipe) + ["model.gguf"] * ("gguf" in (recipe.get("target") or ()))
    if "gptq" in (recipe.get("target") or ()):
        names += [f"gptq/{name}" for name in _GPTQ_OF_FIRST_RELEASE]
    sealed = place.has(CARD_NAME) and _SEALED.fullmatch(place.path(CARD_NAME).read_text("utf-8", "replace"))
    if sealed and digest_of([sealed[1].encode()]).startswith(sealed[2]):
        names.append(CARD_NAME)
    return list(filter(_is_inside, names))


def _variant(name: str) -> str | None:
    """The `variant` of a weight file or its index, empty if it has none. None for any other file."""
    found = re.fullmatch(r"model(?:\.(.+?))?(?:-\d+-of-\d+)?\.safetensors(?:\.index(?:\.(.+))?\.json)?", name)
    return (found[1] or found[2] or "") if found else None


def _is_blank_card(card: Path) -> bool:
    """Whether a card is the empty form that pushing a tokenizer leaves in a new repository."""
    words = card.read_text("utf-8", "replace")
    remark = re.search(r"^.*This model card has been automatically generated\.$", words, re.MULTILINE)
    if remark is None:
        return False
    form = ModelCard.from_template(ModelCardData(), model_description=remark[0])
    return words.partition("\n---\n")[2].strip() == form.text.strip()


def _json(place: LocalFolder, name: str) -> dict[str, Any]:
    try:
        return read_json(place.path(name)) if place.has(name) else {}
    except QATError:  # somebody else's file, which vouches for nothing
        return {}


def _is_inside(name: str) -> bool:
    """Whether a name stays within its folder. A record may have been downloaded, and is not trusted."""
    return not Path(name).anchor and ".." not in Path(name).parts
