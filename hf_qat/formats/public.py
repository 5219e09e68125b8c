"""What may be said in a file that can be shared: no token, and no local path."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from huggingface_hub import get_token

from hf_qat.errors import printable

_SECRET_NAME = re.compile(r"(^|[_-])(token|secret|password|api_?key|authorization)$", re.IGNORECASE)
_SECRET = re.compile(
    r"\b(hf|api_org)_[A-Za-z0-9]{20,}|(?<=://)[^\s/@]+(?=@)|(?<=token=)[^\s&,]+|(?<=Bearer )\S+"
)
_ROOT = r"(?:file:///?|(?<!:)//|~[\\/]|[A-Za-z]:[\\/]|\\\\|/)"
_PATH_IN_TEXT = re.compile(rf"(?<![\w./\\*<\]}})-]){_ROOT}(?:[^\s/\\\"'<>,;]+[/\\]+)+")


class Public:
    """Takes tokens and local paths out of a run's settings, and out of any text that goes with them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._secrets = [
            secret for secret in (get_token(), *_secrets_in(settings)) if secret and len(secret) > 3
        ]
        self.settings: dict[str, Any] = self._value(
            {key: last_part(value) if _is_path(key, value) else value for key, value in settings.items()}
        )

    def text(self, words: str) -> str:
        for secret in self._secrets:
            words = words.replace(secret, "[hidden]")
        words = _PATH_IN_TEXT.sub("", _SECRET.sub("[hidden]", words))
        return printable(words, keep="\n\t")

    def name(self, name: str) -> str:
        """On one line. A name that is a path as a whole may have spaces in it."""
        if re.match(_ROOT, name):
            name = last_part(name)
        return " ".join(self.text(name).split())

    def command(self, script: str) -> str:
        """The command line that gives these settings."""
        script = self.name(script)
        lines = [f"accelerate launch {shlex.quote(script)}" if script.endswith(".py") else script]
        for flag, value in {**self.settings, "output_dir": "out"}.items():
            values = value if isinstance(value, list) else [value]
            if value is not None and values:
                words = (each if isinstance(each, str) else json.dumps(each) for each in values)
                lines.append(shlex.join([f"--{flag}", *words]))
        return " \\\n  ".join(lines)

    def _value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            kept = {str(key): each for key, each in value.items() if not _SECRET_NAME.search(str(key))}
            return {self.name(key): self._value(each) for key, each in kept.items()}
        if isinstance(value, list | tuple):
            return [self._value(each) for each in value]
        return value if value is None or isinstance(value, int | float) else self.name(str(value))


def _secrets_in(settings: Mapping[str, Any]) -> list[str]:
    own = [
        value for key, value in settings.items() if isinstance(value, str) and _SECRET_NAME.search(str(key))
    ]
    return own + [
        each for value in settings.values() if isinstance(value, Mapping) for each in _secrets_in(value)
    ]


class Token(str):
    """A Hub token that is pickled as None, so that no saved object holds it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "Token":
        return self


def unsaved(token: str | bool | None) -> str | bool | None:
    return Token(token) if isinstance(token, str) else token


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
    """Only the disk can tell such a path from a Hub id."""
    return bool(re.search(r"[/\\]", value)) and os.path.exists(value)  # noqa: PTH110 (never raises)


def _is_path(setting: str, value: Any) -> bool:
    return isinstance(value, str) and (setting.endswith("_file") or _is_folder_and_name(value))


def last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
