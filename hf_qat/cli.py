"""The `hf-qat` command."""

import sys
from collections.abc import Sequence
from importlib import import_module

from hf_qat.commands import Parser
from hf_qat.recipe import as_command

_COMMANDS = {
    "train": "calibrate, train and pack a causal language model",
    "plan": "show the memory and disk that train would need",
    "data": "prepare and show the data that train would use",
    "inspect": "show what a saved model holds",
    "eval": "score a saved model against a float one",
    "export": "write a saved model in another runtime's format",
    "compare": "put the results of several runs in one table",
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="hf-qat", description="Quantization-aware training for Hugging Face models.")
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    with as_command():
        import_module(f"hf_qat.commands.{parser.parse_args(words[:1]).command}").main(words[1:])
