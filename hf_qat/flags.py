"""A dataclass field that `HfArgumentParser` turns into a flag."""

from dataclasses import field
from typing import Any


def flag(help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help})
