"""The `hf-qat` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import NoReturn

import torch

from hf_qat.data.documents import read_file
from hf_qat.data.rows import scoring_windows
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import WINDOWS, Reference
from hf_qat.formats.folder import require_manifest, weight_bytes
from hf_qat.kernels.device import default_device
from hf_qat.layers.summary import expected_bytes
from hf_qat.loading.load import load_float, load_packed
from hf_qat.recipe import Job, as_command, parse_settings
from hf_qat.recipe.planning import describe_needs
from hf_qat.recipe.source import open_source
from hf_qat.reporting.inspection import describe_model
from hf_qat.reporting.table import Result, results_table


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    with as_command():
        if words[:1] == ["train"]:  # it has a parser of its own
            _train(words[1:])
        elif words[:1] == ["plan"]:  # it takes the same flags, but writes nothing
            for line in describe_needs(parse_settings(["--output_dir=.", *words[1:]])):
                print(line)
        else:
            arguments = _make_parser().parse_args(words)
            arguments.run(arguments)


def _train(argv: Sequence[str]) -> None:
    job = Job(parse_settings(argv))
    training_rows, held_out_rows = job.prepare_data()
    model = job.load_model()
    job.calibrate(model, training_rows)
    job.train(model, training_rows, held_out_rows)
    job.finish()


def _inspect(arguments: argparse.Namespace) -> None:
    if bool(arguments.reference) != bool(arguments.text):
        raise QATError("--reference and --text go together: give both or neither.")
    lines = list(describe_model(arguments.model, require_manifest(arguments.model)))
    if arguments.reference:
        lines += ["", results_table(_score(arguments))]
    print("\n".join(lines))


def _evaluate(arguments: argparse.Namespace) -> None:
    reference, model = results = _score(arguments)
    if arguments.json:
        figures = {"weight_bytes": model.weight_bytes, "reference_perplexity": reference.scores.perplexity}
        print(json.dumps({**asdict(model.scores), **figures}))
    else:
        print(results_table(results))


def _score(arguments: argparse.Namespace) -> tuple[Result, Result]:
    source, original = open_source(arguments.model), open_source(arguments.reference)
    source.require_same_vocabulary(original)
    if arguments.windows < 1 or (arguments.max_length is not None and arguments.max_length < 2):
        raise QATError(
            "There is nothing to score: use --windows of at least 1 and --max_length of at least 2."
        )
    length = original.row_length(source.row_length(arguments.max_length))
    documents = read_file(arguments.text, arguments.text_column, 1 << 16)
    rows = scoring_windows(documents, original.tokenizer, length, arguments.windows)

    device = default_device()
    reference = Reference(load_float(original.name).to(device), rows)
    if source.manifest is None:
        model = load_float(source.name).to(device)
    else:
        model = load_packed(source.name, dtype=torch.float32, device_map=device)
    return (
        Result("reference", expected_bytes(original.skeleton, None, original.dtype), reference.own_scores()),
        Result("model", weight_bytes(source.name), reference.score(model)),
    )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QATError(f"{message}: see `{self.prog} --help`.")


def _make_parser() -> _Parser:
    parser = _Parser(prog="hf-qat", description="Quantization-aware training for Hugging Face models.")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("train", help="calibrate, train and pack a causal language model")
    commands.add_parser("plan", help="show the memory and disk that train would need")
    inspect = commands.add_parser("inspect", help="show what a saved model holds")
    evaluate = commands.add_parser("eval", help="score a saved model against a float one")
    for command, run in (inspect, _inspect), (evaluate, _evaluate):
        command.set_defaults(run=run)
        command.add_argument("model", help="a folder or Hub id")
        command.add_argument("--reference", required=command is evaluate, help="the float model")
        command.add_argument("--text", required=command is evaluate, help="a .txt or .jsonl file to score on")
        command.add_argument("--text_column", help="the field of a .jsonl file that holds the text")
        command.add_argument(
            "--windows", type=int, default=WINDOWS, help="how many, spread evenly over the text"
        )
        command.add_argument("--max_length", type=int, help="tokens in a window (512)")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    return parser
