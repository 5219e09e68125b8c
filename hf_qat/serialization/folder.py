"""Finds and reads the files of a model's folder or Hub repository, and names the fix for a bad one."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from hf_qat.errors import QATError, first_line
from hf_qat.integrations.private_names import cached_file_if_present
from hf_qat.log import silenced
from hf_qat.serialization.manifest import Manifest

CARD_NAME = "README.md"
MERGE_ADAPTER = (
    "merge it first, with peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload(), "
    "and save that model and its tokenizer to a new folder."
)
GET_AGAIN = "copy or download the model again."
_DEEPEST = 64
_WEIGHT_NAMES = (
    *("model{}.safetensors", "model.safetensors.index{}.json"),
    *("pytorch_model{}.bin", "pytorch_model.bin.index{}.json"),
)
"""The weight files or indexes that transformers tries, in its order, each with the place of a variant."""


def read_json(file: Path) -> dict[str, Any]:
    """The object in a JSON file. Its depth has a limit, since libraries copy configs by recursion."""
    refuse_lfs_pointer(file)
    too_deep = QATError(f"{file} is nested more than {_DEEPEST} deep: restore the file.")
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
    except RecursionError:
        raise too_deep from None
    except (OSError, ValueError) as error:
        raise QATError(f"{file} is not JSON ({first_line(error)}): restore the file.") from error
    if not isinstance(content, dict):
        raise QATError(f"{file} holds no JSON object: restore the file.")
    level: list[Any] = [content]
    for _ in range(_DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return content


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def read_card_data(card: Path) -> ModelCardData:
    """The front matter of a model card. It is empty if the card is missing or broken."""
    try:
        with silenced("huggingface_hub.repocard", "huggingface_hub.repocard_data"):
            return ModelCard.load(card, ignore_metadata_errors=True).data
    except RecursionError:
        raise QATError(f"The header of {card} is nested too deep to read: mend or remove the file.") from None
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError):
        return ModelCardData()


def refuse_lfs_pointer(file: Path) -> None:
    with suppress(OSError), file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            raise QATError(f"{file} is a Git LFS pointer, not the file itself: run `git lfs pull` there.")


def config_file(name_or_path: str | Path, **hub_options: Any) -> Path:
    """The config.json of a folder, or of a Hub model in the cache."""
    name, path = str(name_or_path), Path(name_or_path)
    if path.is_file():
        raise QATError(f"{name} is a file: give the model's folder or its Hub id.")
    if not path.exists() and (path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1):
        raise QATError(f"The model folder {name} does not exist: check the path, or give a Hub id.")
    if path.is_dir():
        path /= hub_options.get("subfolder") or ""
        if (path / CONFIG_NAME).is_file():
            return path / CONFIG_NAME
        is_adapter = (path / ADAPTER_CONFIG_NAME).is_file()
        complaint = f"{path} holds no {CONFIG_NAME}: give a folder written by save_pretrained."
    else:
        try:
            return Path(cached_file(name, CONFIG_NAME, **hub_options))
        except (OSError, ValueError) as error:
            is_adapter = has_file(name, ADAPTER_CONFIG_NAME, hub_options)
            complaint = (
                f"The model {name} is neither a folder nor reachable on the Hub ({first_line(error)}): "
                "check the name, the revision and the connection, or run `hf auth login` if it is private."
            )
    raise QATError(f"{name} is a PEFT adapter, not a model: {MERGE_ADAPTER}" if is_adapter else complaint)


def has_file(name: str, file: str, hub_options: Mapping[str, Any]) -> bool:
    try:
        return bool(cached_file(name, file, **hub_options))
    except (OSError, ValueError):
        return False


def read_config(name_or_path: str | Path, **hub_options: Any) -> dict[str, Any]:
    """The config.json of a folder or a Hub model, as it is written."""
    return read_json(config_file(name_or_path, **hub_options))


def read_manifest(name_or_path: str | Path, **hub_options: Any) -> Manifest | None:
    """The manifest of a saved model, or None for a float one. One that another tool quantized is refused."""
    return Manifest.from_config(read_config(name_or_path, **hub_options), str(name_or_path))


def own_auto_class(config: Mapping[str, Any]) -> str | None:
    """The Auto class under which a config names the model's own code for its architecture."""
    saved_as = f".{(config.get('architectures') or [''])[0]}"
    named = [name for name, code in config.get("auto_map", {}).items() if str(code).endswith(saved_as)]
    return max(named, key=len, default=None)  # AutoModel may name the same class


def load_tokenizer(name: str | Path, **options: Any) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **options})
    except Exception as error:  # the tokenizers library raises plain ones
        raise QATError(
            f"{name} has no usable tokenizer ({first_line(error)}): save one beside it."
        ) from error
    # Without its files, some tokenizers load as an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise QATError(f"{name} has no tokenizer: save one beside it.")
    return tokenizer


def weight_files(name_or_path: str | Path, variant: str | None = None, **hub_options: Any) -> list[Path]:
    """The weight files that transformers would read, downloaded if need be. An index decides among shards."""

    def fetch(name: str) -> str | None:
        return cached_file_if_present(name_or_path, name, **hub_options)

    named = read_config(name_or_path, **hub_options).get("transformers_weights")
    names = [named] if named else [name.format(f".{variant}" if variant else "") for name in _WEIGHT_NAMES]
    file = next(filter(None, map(fetch, names)), None)
    if file is None or not file.endswith(".json"):
        return [Path(file)] if file else []
    shards = {name: fetch(name) for name in sorted(set(read_json(Path(file)).get("weight_map", {}).values()))}
    if missing := [name for name, found in shards.items() if found is None]:
        raise QATError(f"{name_or_path} lacks {missing[0]}: {GET_AGAIN}")
    return [Path(found) for found in shards.values() if found]


def weight_bytes(name_or_path: str | Path) -> int:
    return sum(file.stat().st_size for file in weight_files(name_or_path))


def digest_of(files: Iterable[Path | bytes]) -> str:
    """The SHA-256 of these files or contents, one after the other."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") if isinstance(file, Path) else BytesIO(file) as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()


def remembered_digest(files: Iterable[Path]) -> str:
    """`digest_of`, for large files that one process asks about again and again."""
    return _digest_when(tuple((file, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ino) for file in files))


@cache
def _digest_when(states: tuple[tuple[Path, int, int, int], ...]) -> str:
    return digest_of(file for file, *_ in states)
