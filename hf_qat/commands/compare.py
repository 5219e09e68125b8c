"""`hf-qat compare`: several models in one table, from the records of their runs or scored anew."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_qat.commands import SOURCE_FLAGS
from hf_qat.commands.scoring import Scoring, ScoringParser, open_models
from hf_qat.errors import QATError
from hf_qat.evaluation.scored import Scored
from hf_qat.log import say
from hf_qat.recipe.output import RECORD_NAME, is_saved_over
from hf_qat.reporting.comparison import Compared, describe_comparison
from hf_qat.reporting.inspection import describe_grids
from hf_qat.reporting.run import Run


def main(argv: Sequence[str]) -> None:
    parser = ScoringParser("compare")
    parser.add_argument("models", nargs="+", help="folders, Hub ids or exports; the first is the baseline")
    arguments = parser.parse_args(argv)
    names = arguments.models = list(dict.fromkeys(arguments.models))
    for flag, value in () if arguments.text else vars(arguments).items():
        if flag not in ("models", *SOURCE_FLAGS) and value != parser.get_default(flag):
            raise QATError(f"--{flag} has nothing to apply to: add --text with a file to score on.")
    compared = _scored(arguments) if arguments.text else (_recorded(arguments, name) for name in names)
    short = [Path(name).absolute().name for name in names]
    labels = short if len(set(short)) == len(names) else names
    say(*describe_comparison(dict(zip(labels, compared, strict=True))))


def _recorded(arguments: argparse.Namespace, name: str) -> Compared:
    if (file := Path(name, arguments.subfolder or "", RECORD_NAME)).exists():
        try:
            run = Run.from_dict(record := json.loads(file.read_text(encoding="utf-8")))
        except (OSError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise QATError(
                f"{name} has no readable {RECORD_NAME}: give the output of a finished run, or add --text."
            ) from error
        if not is_saved_over(record, file.parent):
            return Compared.of(run)
    try:
        model, _ = open_models(arguments, name)
    except QATError as error:
        raise QATError(f"{name} has no {RECORD_NAME} and does not open as a model. {error}") from error
    return Compared(model.weight_bytes, [], about=describe_grids(model.source))


def _scored(arguments: argparse.Namespace) -> Iterator[Compared]:
    """Each model has its own tokenizer. Those that read the files alike share the reference's run."""
    opened = [open_models(arguments, name) for name in arguments.models]
    scorings = [Scoring(arguments, *pair, others=[model for model, _ in opened]) for pair in opened]
    reference = None
    for scoring in scorings:
        shared = reference and scoring.reference and _digests(reference.files) == _digests(scoring.files)
        if reference is None or not shared:
            reference = None  # before another is loaded
            reference = scoring.run_reference()
        yield Compared(scoring.model.weight_bytes, scoring.tables(reference))


def _digests(files: Sequence[Scored]) -> list[str]:
    return [file.digest for file in files]
