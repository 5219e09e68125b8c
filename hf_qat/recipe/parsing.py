"""Reads the recipe's settings from flags and a YAML file."""

import argparse
import difflib
import inspect
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from decimal import Decimal
from typing import Any, NoReturn

from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from hf_qat.errors import QATError
from hf_qat.loading.config import QATConfig
from hf_qat.recipe.bounds import check_bounds
from hf_qat.recipe.config_file import read_config, read_value
from hf_qat.recipe.settings import RecipeOptions, Settings

# A flag on one side displaces the other side, where that comes from a config or a script's defaults.
_ALTERNATIVES = [
    ({"train_file"}, {"dataset_name", "dataset_config_name", "dataset_split", "streaming"}),
    ({"train_tokens"}, {"max_minutes"}),
    ({"text_column"}, {"prompt_column", "completion_column"}),
]
_OPTIONAL = ("embedding_bits", "conv_bits", "activations", "modules_to_not_convert")
"""The word "none" takes these off a saved model."""
_ADDING_UP = ("train_file", "eval_file", "tasks", "ignore_columns")
"""Given twice, these flags would otherwise drop their first values without a word."""


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QATError(f"{' '.join(message.split())}: see --help.")

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if names[0].removeprefix("--") in _ADDING_UP:
            options["action"] = "extend"
        return super().add_argument(*names, **options)


def parse_settings(
    argv: Sequence[str] | None = None, most_bits: int | None = None, **defaults: Any
) -> Settings:
    """Flags win over the `--config` file, and that over a script's own `defaults`.

    Without `--bits`, a saved model keeps its own, unless they are more than `most_bits`.
    """
    parser = _make_parser()
    known = {action.dest for action in parser._actions} - {"help", "config"}
    given = _parse(parser, sys.argv[1:] if argv is None else argv, known)
    if (path := given.pop("config", None)) is not None:
        given = _over(_read_yaml(parser, path, known, given.get("encoding")), given)
    given = _over(defaults, given)
    check_bounds(given)
    if given.get("distill_weight", 1) < 1:
        given.setdefault("objective", "finetune")

    def among(names: Iterable[str]) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    options = RecipeOptions(**among(field.name for field in fields(RecipeOptions)))
    grid = among(inspect.signature(QATConfig).parameters)
    grid |= {name: None for name in _OPTIONAL if grid.get(name) in ("none", ["none"])}
    quantization = QATConfig(**grid)
    if not given.get("output_dir"):
        raise QATError("No output folder is named: pass --output_dir.")
    training = among(field.name for field in fields(TrainingArguments))
    return Settings(options, quantization, training, given, most_bits)


def _over(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    sides = [*_ALTERNATIVES, *(pair[::-1] for pair in _ALTERNATIVES)]
    displaced = {name for ours, theirs in sides if any(map(stronger.get, ours)) for name in theirs}
    return {**{name: value for name, value in weaker.items() if name not in displaced}, **stronger}


def _make_parser() -> _Parser:
    parser = _Parser(
        (RecipeOptions, TrainingArguments),
        description="Calibrates, trains and packs a causal language model.",
        usage="%(prog)s --model_name_or_path MODEL --output_dir FOLDER [--config FILE] [options]",
        epilog="Any other field of transformers.TrainingArguments is a flag too, such as --learning_rate.",
        allow_abbrev=False,
    )
    hidden = {field.name for field in fields(TrainingArguments)} - {
        "output_dir",
        "push_to_hub",
        "hub_model_id",
    }
    parser.add_argument("--config", help="A YAML file whose keys are these flags.")
    grid = parser.add_argument_group("QATConfig")
    grid.add_argument("--bits", type=int, help="2, 3, 4 or 8.")
    grid.add_argument("--group_size", type=_number_or_word, help="Inputs to a scale, -1 for all, or auto.")
    grid.add_argument(
        "--symmetric", type=string_to_bool, nargs="?", const=True, help="false adds zero points."
    )
    grid.add_argument(
        "--embedding_bits", type=_number_or_word, help="For the embeddings and the head, or none."
    )
    grid.add_argument("--modules_to_not_convert", nargs="+", help="Names or globs to leave in float.")
    grid.add_argument("--overrides", type=_mapping, help="""Such as '{"down_proj": {"bits": 8}}'.""")
    grid.add_argument("--conv_bits", type=_number_or_word, help="Bits for Conv1d and Conv2d layers.")
    grid.add_argument("--activations", help="int8, int8-static or none.")
    grid.add_argument("--observer", help="For int8-static: min-max, moving-average, percentile or mse.")
    grid.add_argument("--target", nargs="+", help="vllm, gguf or gptq: checked first, and exported last.")
    grid.add_argument("--train_mode", help="full, lora or scales. By default, the first that fits in memory.")
    grid.add_argument("--lora_rank", type=int, help="The rank of the update in lora mode.")
    for action in parser._actions:
        action.default = argparse.SUPPRESS  # so that only what was given is seen
        if action.type is int:
            action.type = _whole_number
        elif action.type is string_to_bool:
            action.type = _truth
        if action.dest in hidden:
            action.help = argparse.SUPPRESS
    return parser


def _parse(parser: _Parser, argv: Sequence[str], known: set[str]) -> dict[str, Any]:
    if empty := [word for word in argv if word.endswith("=--")]:  # argparse would make it an empty list
        raise QATError(f"{empty[0]!r} has no value: give one.")
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        name = unknown[0].partition("=")[0]
        raise QATError(f"{name} is not a flag: {_suggestion(name.lstrip('-'), known, '--')}.")
    return vars(given)


def _read_yaml(parser: _Parser, path: str, known: set[str], encoding: str | None) -> dict[str, Any]:
    """Values go through the flags' own converters, so `1e-5` means the same in both places."""
    lists = {action.dest for action in parser._actions if action.nargs == "+"}
    given = {}
    for key, (place, value) in read_config(path, encoding).items():
        if key not in known:
            raise QATError(f"{place} has the unknown key {key[:60]!r}: {_suggestion(key[:60], known, '')}.")
        if value == []:
            continue
        if isinstance(value, list) and key not in lists:
            raise QATError(f"{place} gives {key} a list: write one value.")
        words = [value] if isinstance(value, str) else value
        try:
            values = [_parse(parser, [f"--{key}={word}"], known)[key] for word in words]
        except QATError as error:
            raise QATError(f"In {place}, {error}") from error
        given[key] = [item for each in values for item in each] if key in lists else values[0]
    return given


def _suggestion(name: str, known: set[str], prefix: str) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"use {prefix}{close[0]} if you meant that, or see --help" if close else "see --help"


def _whole_number(text: str) -> int:
    """Budgets are often written as `1e6`, and programs write `4.0`."""
    if re.fullmatch(r"\s*[-+]?\d[\d_]{0,24}(\.0|(\.\d{1,9})?[eE]\+?\d\d?)?\s*", text):
        number = Decimal(text)
        if number == int(number):
            return int(number)
    raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a whole number, such as 4, 65536 or 1e6")


def _truth(text: str) -> bool:
    word = text.strip().lower()
    return word == "on" if word in ("on", "off") else string_to_bool(word)


def _number_or_word(text: str) -> int | str:
    return text.strip().lower() if text.strip().isalpha() else _whole_number(text)


def _mapping(text: str) -> Any:
    try:
        return read_value(text, "the value")
    except QATError as error:
        raise argparse.ArgumentTypeError(str(error).rpartition(": ")[0]) from error
