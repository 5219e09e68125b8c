"""`hf-qat eval`: scores a saved model against a float one."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

import torch

from hf_qat.commands import Parser
from hf_qat.data.documents import read_file
from hf_qat.data.rows import scoring_windows
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import WINDOWS, Reference
from hf_qat.formats.folder import weight_bytes
from hf_qat.kernels.device import default_device
from hf_qat.layers.summary import expected_bytes
from hf_qat.loading.load import load_float, load_packed
from hf_qat.recipe.source import open_source
from hf_qat.reporting.table import Result, results_table


def main(argv: Sequence[str]) -> None:
    parser = scoring_parser("eval", required=True)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    reference, model = results = score(arguments)
    if arguments.json:
        figures = {"weight_bytes": model.weight_bytes, "reference_perplexity": reference.scores.perplexity}
        print(json.dumps({**asdict(model.scores), **figures}))
    else:
        print(results_table(results))


def scoring_parser(command: str, required: bool) -> Parser:
    parser = Parser(prog=f"hf-qat {command}")
    parser.add_argument("model", help="a folder or Hub id")
    parser.add_argument("--reference", required=required, help="the float model")
    parser.add_argument("--text", required=required, help="a file to score on")
    parser.add_argument("--text_column", help="the column that holds the text")
    parser.add_argument("--windows", type=int, default=WINDOWS, help="how many, spread evenly over the text")
    parser.add_argument("--max_length", type=int, help="tokens in a window (512)")
    return parser


def score(arguments: argparse.Namespace) -> tuple[Result, Result]:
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
