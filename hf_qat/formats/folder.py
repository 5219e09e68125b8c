"""Reading a model's folder, and replacing its files without leaving half of one."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, cached_file

from hf_qat.errors import QATError, first_line
from hf_qat.formats.manifest import Manifest

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(merges|vocab)\.txt|tokenizer\.model|chat_template\.jinja"
)


def read_config(name_or_path: str | Path, **hub_options: Any) -> dict[str, Any]:
    """The config.json of a folder or a Hub model, as it is written."""
    name, path = str(name_or_path), Path(name_or_path)
    if path.is_file():
        raise QATError(f"{name} is a file: give the model's folder or its Hub id.")
    if not path.exists() and (path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1):
        raise QATError(f"The model folder {name} does not exist: check the path, or give a Hub id.")
    if path.is_dir() and not (path / hub_options.get("subfolder", "") / CONFIG_NAME).is_file():
        raise QATError(f"{name} holds no {CONFIG_NAME}: give a folder written by save_pretrained.")
    try:
        return json.loads(Path(cached_file(name, CONFIG_NAME, **hub_options)).read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        raise QATError(f"The {CONFIG_NAME} of {name} is not JSON ({error}): restore the file.") from error
    except (OSError, ValueError, TypeError) as error:
        raise QATError(
            f"The model {name} is neither a folder nor reachable on the Hub ({first_line(error)}): "
            "check the name and the connection, or run `hf auth login` if it is private."
        ) from error


def read_manifest(name_or_path: str | Path, **hub_options: Any) -> Manifest | None:
    """None for a float model. A model that another tool quantized is an error."""
    return Manifest.from_config(read_config(name_or_path, **hub_options), str(name_or_path))


def require_manifest(name_or_path: str | Path, **hub_options: Any) -> Manifest:
    manifest = read_manifest(name_or_path, **hub_options)
    if manifest is None:
        raise QATError(f"{name_or_path} is a float model: give a model that hf_qat saved.")
    return manifest


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (ValueError, OSError, ImportError) as error:
        raise QATError(
            f"{name} has no usable tokenizer ({first_line(error)}): save one beside it."
        ) from error
    # Without its files, some tokenizers load as an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise QATError(f"{name} has no tokenizer: save one beside it.")
    return tokenizer


def safetensors_files(name_or_path: str | Path) -> list[Path]:
    """The model's weight files, downloaded if need be. A model in `.bin` files has none."""
    folder = Path(name_or_path)
    if not folder.is_dir():
        folder = Path(snapshot_download(str(name_or_path), allow_patterns="model*.safetensors"))
    return sorted(file for file in folder.glob("*.safetensors") if _WEIGHT_FILE.fullmatch(file.name))


def weight_bytes(name_or_path: str | Path) -> int:
    return sum(file.stat().st_size for file in safetensors_files(name_or_path))


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise QATError(
            f"{folder} cannot be written ({first_line(error)}): make room, or choose another folder. "
            "What was saved before is intact."
        ) from error


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all of them are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        yield Path(scratch)
        move_model(Path(scratch), folder)


def give_usual_permissions(file: Path) -> None:
    """safetensors writes files that only their owner can read, which a server's own user then cannot."""
    probe = file.with_name(f".{file.name}.mode")
    with suppress(OSError):  # some file systems have no permissions
        probe.touch()
        shutil.copymode(probe, file)
    probe.unlink(missing_ok=True)


def move_model(source: Path, folder: Path) -> None:
    """The config moves last. An earlier save's weights and tokenizer go, lest they shadow the new ones."""
    names = sorted((file.name for file in source.iterdir()), key=lambda name: name == CONFIG_NAME)
    if CONFIG_NAME in names:  # so that a folder caught in between does not pass for a model
        (folder / CONFIG_NAME).unlink(missing_ok=True)
    for name in names:
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        if name.endswith(".safetensors"):
            give_usual_permissions(source / name)
        (source / name).replace(folder / name)
    for kind in (_WEIGHT_FILE, _TOKENIZER_FILE):
        if any(kind.fullmatch(name) for name in names):
            for file in folder.iterdir():
                if kind.fullmatch(file.name) and file.name not in names:
                    file.unlink()
