"""Dataclass fields that `HfArgumentParser` turns into flags."""

from dataclasses import field
from typing import Any


def flag(help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help})


def list_flag(help: str) -> Any:
    """A flag with several values. Given twice, it keeps the first ones too."""
    return field(default=None, metadata={"help": help, "action": "extend"})
