"""Reads the recipe's settings from flags and a YAML file."""

import argparse
import difflib
import inspect
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from hf_qat.errors import QATError, first_line
from hf_qat.loading.config import QATConfig
from hf_qat.recipe.settings import RecipeOptions, Settings


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QATError(f"{message}: see --help.")


def parse_settings(argv: Sequence[str] | None = None, **defaults: Any) -> Settings:
    """Flags win over the `--config` file, and that over a script's own `defaults`."""
    parser = _make_parser()
    known = {action.dest for action in parser._actions} - {"help", "config"}
    given = _parse(parser, sys.argv[1:] if argv is None else argv, known)
    if (path := given.pop("config", None)) is not None:
        given = {**_read_yaml(parser, path, known), **given}
    given = {**defaults, **given}

    def among(names: Iterable[str]) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    options = RecipeOptions(**among(field.name for field in fields(RecipeOptions)))
    quantization = QATConfig(**among(inspect.signature(QATConfig).parameters))
    if not given.get("output_dir"):
        raise QATError("No output folder is named: pass --output_dir.")
    return Settings(options, quantization, among(field.name for field in fields(TrainingArguments)), given)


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
    grid.add_argument("--embedding_bits", type=int, help="Bits for the embeddings and the head.")
    grid.add_argument("--modules_to_not_convert", nargs="+", help="Names or globs to leave in float.")
    grid.add_argument("--overrides", type=_mapping, help="""Such as '{"down_proj": {"bits": 8}}'.""")
    grid.add_argument("--conv_bits", type=int, help="Bits for Conv1d and Conv2d layers.")
    grid.add_argument("--activations", help="int8 or int8-static.")
    grid.add_argument("--observer", help="For int8-static: min-max, moving-average, percentile or mse.")
    grid.add_argument("--target", nargs="+", help="vllm, gguf or gptq: checked first, and exported last.")
    grid.add_argument("--train_mode", help="full, lora or scales. By default, the first that fits in memory.")
    grid.add_argument("--lora_rank", type=int, help="The rank of the update in lora mode.")
    for action in parser._actions:
        action.default = argparse.SUPPRESS  # so that only what was given is seen
        if action.dest in hidden:
            action.help = argparse.SUPPRESS
    return parser


def _parse(parser: _Parser, argv: Sequence[str], known: set[str]) -> dict[str, Any]:
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        name = unknown[0].partition("=")[0]
        raise QATError(f"{name} is not a flag: {_suggestion(name.lstrip('-'), known, '--')}.")
    return vars(given)


def _read_yaml(parser: _Parser, path: str, known: set[str]) -> dict[str, Any]:
    """Values go through the flags' own converters, so `1e-5` means the same in both places."""
    try:
        entries = yaml.safe_load(Path(path).read_bytes()) or {}
    except OSError as error:
        raise QATError(f"The config {path} cannot be read ({error.strerror}): check the path.") from error
    except yaml.YAMLError as error:
        raise QATError(f"{path} is not valid YAML ({' '.join(str(error).split())}): correct it.") from error
    if not isinstance(entries, dict):
        raise QATError(f"{path} holds no settings: write one `key: value` to a line.")
    argv = []
    for key, value in entries.items():
        if key not in known:
            raise QATError(f"{path} has the unknown key {key!r}: {_suggestion(str(key), known, '')}.")
        if isinstance(value, list):
            argv += [f"--{key}", *map(str, value)] if value else []
        elif value is not None:
            argv.append(f"--{key}={json.dumps(value) if isinstance(value, dict) else value}")
    try:
        return _parse(parser, argv, known)
    except QATError as error:
        raise QATError(f"In {path}, {error}") from error


def _suggestion(name: str, known: set[str], prefix: str) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"use {prefix}{close[0]} if you meant that, or see --help" if close else "see --help"


def _number_or_word(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _mapping(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"not JSON or YAML ({first_line(error)})") from error
