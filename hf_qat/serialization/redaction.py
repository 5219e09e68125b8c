"""Redaction of files that may be shared: they hold no token, no local path, and none of the user's chats."""

import copy
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import get_token
from transformers.utils import CONFIG_NAME

from hf_qat.errors import printable
from hf_qat.serialization.folder import json_bytes, read_json
from hf_qat.serialization.manifest import MANIFEST_KEY

_SECRET_NAME = re.compile(r"(^|[_-])(token|secret|password|api_?key|authorization)$", re.IGNORECASE)
_SECRET = re.compile(
    r"\b(hf|api_org)_[A-Za-z0-9]{20,}|(?<=://)[^\s/@]+(?=@)|(?<=token=)[^\s&,]+|(?<=Bearer )\S+"
)
_ROOT = r"(?:file:///?|(?<!:)//|~[\\/]|[A-Za-z]:[\\/]|\\\\|/)"
_PATH_IN_TEXT = re.compile(rf"(?<![\w./\\*<\]}})-]){_ROOT}(?:[^\s/\\\"'<>,;]+[/\\]+)+")
_FIRST_WILDCARD = re.compile(r"[^/\\]*[*?].*", re.DOTALL)
_NUMBERED = re.compile(r"\d+/[^/\\]+")
_MAY_BE_LOCAL = ("model_name_or_path", "teacher", "chat_template", "dataset_name")
_VERBATIM = ("chat_template_kwargs",)
"""The saved chat template holds these anyway, and any change would make another model."""
# The report's template writes these marks. The text between them is escaped, and so cannot hold one.
_PRIVATE_PART = re.compile(rb"<!-- private -->.*?(<!-- /private -->|\Z)", re.DOTALL)
_PRIVATE_KEYS = {"findings", "samples"}


class Redactor:
    """Takes tokens and local paths out of a run's settings, and out of any text that goes with them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._secrets = [each for each in (get_token(), *_secrets_in(settings)) if each and len(each) > 3]
        paths = [each for key, value in settings.items() for each in _listed(value) if _is_path(key, each)]
        self._short = _short_names(paths)
        self.settings: dict[str, Any] = self._value(settings)

    def without_secrets(self, words: str) -> str:
        for secret in self._secrets:
            words = words.replace(secret, "[hidden]")
        return printable(_SECRET.sub("[hidden]", words), keep="\n\t")

    def text(self, words: str) -> str:
        """Free text without secrets, and with each path cut to its last part."""
        return _PATH_IN_TEXT.sub("", self.without_secrets(words))

    def name(self, name: str) -> str:
        """As `text`, but on one line. A name that is a path as a whole may have spaces in it."""
        if re.match(_ROOT, name):
            name = last_part(name)
        return " ".join(self.text(name).split())

    def command(self, script: str) -> str:
        """The command line that gives these settings. `script` may have its launcher in front."""
        script = self.name(script)
        is_bare = script.endswith(".py") and not script.startswith("accelerate launch ")
        lines = [f"accelerate launch {shlex.quote(script)}" if is_bare else script]
        inputs = {str(each).partition("/")[0] for value in self.settings.values() for each in _listed(value)}
        output = next(name for n in count(1) if (name := f"out-{n}" if n > 1 else "out") not in inputs)
        for flag, value in {**self.settings, "output_dir": output}.items():
            words = [each if isinstance(each, str) else json.dumps(each) for each in _listed(value)]
            if isinstance(value, str) and value.startswith("-"):  # or it would be taken for a flag
                lines.append(shlex.quote(f"--{flag}={value}"))
            elif value is not None and words:
                lines.append(shlex.join([f"--{flag}", *words]))
        return " \\\n  ".join(lines)

    def _value(self, value: Any, setting: str = "") -> Any:
        if isinstance(value, Mapping):
            kept = {str(key): each for key, each in value.items() if not _SECRET_NAME.search(str(key))}
            return {self.name(key): self._value(each, key) for key, each in kept.items()}
        if isinstance(value, list | tuple):
            return [self._value(each, setting) for each in value]
        if value is None or isinstance(value, int | float):
            return value
        if setting in _VERBATIM:
            return self.without_secrets(str(value))
        words = self._short.get(str(value), str(value))
        return self.text(last_part(words) if re.match(_ROOT, words) else words)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _short_names(paths: Iterable[str]) -> dict[str, str]:
    """The last part of each path. Paths that would then look alike get numbered folders, as in 2/a.txt."""
    short = {path: path if _NUMBERED.fullmatch(path) else _own_part(path) for path in paths}
    places = {os.path.normpath(path): name for path, name in short.items()}
    uses = Counter(places.values())
    for place, name in places.items():
        if uses[name] > 1 and name != place:
            places[place] = next(new for n in count(1) if (new := f"{n}/{name}") not in places.values())
    return {path: places[os.path.normpath(path)] for path in short}


def _own_part(path: str) -> str:
    """The last part of a path. A glob keeps all from its first wildcard on, or it would match other files."""
    pattern = "://" not in path and _FIRST_WILDCARD.search(path)
    return pattern[0] if pattern else last_part(path)


def _secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(key)):
            yield value


class Token(str):
    """A Hub token that is pickled as None, so that no saved object holds it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "Token":
        return self


def unsaved(token: str | bool | None) -> str | bool | None:
    return Token(token) if isinstance(token, str) else token


def shareable_config(config: dict[str, Any]) -> dict[str, Any]:
    """The contents of a model's config.json without local paths or secrets, in its manifest too."""
    config = copy.deepcopy(config)
    if manifest := (config.get("quantization_config") or {}).get(MANIFEST_KEY):
        manifest |= Redactor({"base_model": manifest["base_model"]}).settings
        if "recipe" in (settings := manifest["settings"]):
            settings["recipe"] = Redactor(settings["recipe"]).settings
    return without_paths(config)


def without_private(name: str, content: Path | bytes) -> Path | bytes:
    """What to upload of a file: a run's report and run.json go without the user's chats and prompts.

    The config goes without the local paths of old saves. A file with nothing private is `content` itself.
    """
    if name == CONFIG_NAME and isinstance(content, Path):
        config = read_json(content)
        return content if (shareable := shareable_config(config)) == config else json_bytes(shareable)
    name = PurePosixPath(name).name
    if name != "run.json" and not name.endswith(".html"):
        return content
    text = content.read_bytes() if isinstance(content, Path) else content
    if name != "run.json":
        return _PRIVATE_PART.sub(b"", text) if _PRIVATE_PART.search(text) else content
    try:
        record = json.loads(text)
    except ValueError:  # somebody else's file
        return content
    if not (isinstance(record, dict) and {"command", "samples"} <= record.keys()):
        return content
    return json_bytes({key: value for key, value in record.items() if key not in _PRIVATE_KEYS})


def without_paths(config: Any) -> Any:
    """The contents of a JSON config, without the keys in which libraries note where it was loaded from."""
    if not isinstance(config, dict):
        return config
    return {
        key: without_paths(value)
        for key, value in config.items()
        if not (key.endswith(("name_or_path", "_file")) and isinstance(value, str) and _is_local(value))
    }


def _is_local(value: str) -> bool:
    return bool(re.match(rf"{_ROOT}|\.\.?[/\\]|.*[/\\].*[/\\]", value)) or _is_folder_and_name(value)


def _is_folder_and_name(value: str) -> bool:
    """Whether "a/b" is a relative path. Only the disk can tell one from a Hub id."""
    return bool(re.search(r"[/\\]", value)) and os.path.exists(value)  # noqa: PTH110 (never raises)


def _is_path(setting: str, value: Any) -> bool:
    if not isinstance(value, str) or setting in _VERBATIM:
        return False
    is_there = setting in _MAY_BE_LOCAL and (_is_local(value) or os.path.exists(value))  # noqa: PTH110
    return is_there or setting.endswith("_file") or _is_folder_and_name(value)


def last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
