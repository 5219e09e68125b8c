"""`hf-qat eval`: scores a saved model against a float one."""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict

import torch
from transformers import PreTrainedModel

from hf_qat.commands import Parser, open_sources
from hf_qat.data.documents import read_file
from hf_qat.data.readers.reading import Reading
from hf_qat.data.rows import scoring_text, scoring_windows
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import WINDOWS, Reference
from hf_qat.evaluation.windows import require_room, strided_windows
from hf_qat.kernels.device import default_device
from hf_qat.layers.summary import expected_bytes
from hf_qat.loading.load import load_float, load_packed
from hf_qat.recipe.source import LanguageModel
from hf_qat.reporting.table import Result, results_table


def main(argv: Sequence[str]) -> None:
    parser = scoring_parser("eval", required=True)
    parser.add_argument(
        "--stride", type=int, help="score the whole text, in windows that start this far apart"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    scoring = Scoring(arguments, arguments.stride)
    reference = Reference(scoring.load_reference(), scoring.rows, scoring.mask)
    original, model = results = scoring.results(reference, scoring.load_model())
    if arguments.json:
        figures = {
            **asdict(model.scores),
            "weight_bytes": model.weight_bytes,
            "reference_perplexity": original.scores.perplexity,
        }
        print(json.dumps({key: value if math.isfinite(value) else None for key, value in figures.items()}))
    else:
        print(results_table(results))


def scoring_parser(command: str, required: bool) -> Parser:
    parser = Parser(prog=f"hf-qat {command}")
    parser.add_argument("model", help="a folder or Hub id")
    parser.add_source_flags()
    parser.add_argument("--reference", required=required, help="the float model")
    parser.add_argument("--text", required=required, help="a file to score on")
    parser.add_argument("--text_column", help="the column that holds the text")
    parser.add_argument("--encoding", help="of a file that is not Unicode, such as cp949")
    parser.add_argument("--windows", type=int, help=f"how many, spread evenly over the text ({WINDOWS})")
    parser.add_argument("--max_length", type=int, help="tokens in a window (512)")
    return parser


class Scoring:
    """The two models and the rows that the arguments name. All is checked before any weight is read."""

    def __init__(self, arguments: argparse.Namespace, stride: int | None = None) -> None:
        windows = WINDOWS if arguments.windows is None else arguments.windows
        if windows < 1 or (arguments.max_length is not None and arguments.max_length < 2):
            raise QATError(
                "There is nothing to score: use --windows of at least 1 and --max_length of at least 2."
            )
        if stride is not None and arguments.windows is not None:
            raise QATError("--stride scores the whole text, and --windows a sample of it: keep one.")
        self._model, self._original = map(
            LanguageModel.open, filter(None, open_sources(arguments, arguments.reference))
        )
        self._model.require_same_vocabulary(self._original)
        lengths = (each.row_length(arguments.max_length) for each in (self._model, self._original))
        length, tokenizer = min(lengths), self._original.tokenizer
        if stride is None:
            require_room(windows, length, self._original.skeleton)
        documents = read_file(
            arguments.text, Reading(text_column=arguments.text_column, encoding=arguments.encoding)
        )
        self.mask: torch.Tensor | None = None
        if stride is None:
            self.rows = scoring_windows(documents, tokenizer, length, windows)
        else:
            self.rows, self.mask = strided_windows(scoring_text(documents, tokenizer), length, stride)
        self._original.require_rows_for(self.rows)

    def load_reference(self) -> PreTrainedModel:
        return load_float(self._original.source).to(default_device())

    def load_model(self) -> PreTrainedModel:
        if self._model.source.manifest is None:
            return load_float(self._model.source).to(default_device())
        return load_packed(self._model.source, dtype=torch.float32, device_map=default_device())

    def results(self, reference: Reference, model: PreTrainedModel) -> tuple[Result, Result]:
        return (
            Result("reference", _size(self._original), reference.own_scores()),
            Result("model", _size(self._model), reference.score(model)),
        )


def _size(model: LanguageModel) -> int:
    """A float model's files may hold a tied weight twice."""
    if model.source.manifest is None:
        return expected_bytes(model.skeleton, None, model.dtype)
    return model.source.weight_bytes()
