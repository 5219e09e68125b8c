"""The subcommands of `hf-qat`. Each module has a `main` that takes the words after its name."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn, TypeVar

from transformers import HfArgumentParser

from hf_qat.errors import QATError

Flags = TypeVar("Flags")


class Parser(HfArgumentParser):
    """Its errors are one line. `groups` are dataclasses of flags."""

    def __init__(self, *groups: Any, **options: Any) -> None:
        super().__init__(groups, formatter_class=argparse.HelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise QATError(f"{message}: see `{self.prog} --help`.")

    def parse_with_model(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses a scoring command. Its model may come last, even straight after the files of `--text`."""
        self.add_argument("model", nargs="?", help="a folder, a Hub id or an export")
        arguments = self.parse_args(argv)
        if arguments.model is None:
            if len(arguments.text or ()) < 2:
                self.error("the following arguments are required: model")
            arguments.model = arguments.text.pop()
        return arguments


def flags_of(group: type[Flags], arguments: argparse.Namespace) -> Flags:
    return group(**{each.name: getattr(arguments, each.name) for each in fields(group)})  # type: ignore[arg-type]
