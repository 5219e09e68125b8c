"""`hf-qat inspect`: shows what a saved model holds and, against a float one, which layers do the harm."""

import argparse
from collections.abc import Iterator, Sequence

from hf_qat.calibration.harm import measure_harm
from hf_qat.commands import open_sources
from hf_qat.commands.eval import Scoring, scoring_parser
from hf_qat.errors import QATError, printable
from hf_qat.evaluation.scoring import Reference
from hf_qat.formats.manifest import Manifest
from hf_qat.layers.base import oriented
from hf_qat.log import say
from hf_qat.reporting.inspection import describe_model
from hf_qat.reporting.ranking import describe_harm
from hf_qat.reporting.table import results_table


def main(argv: Sequence[str]) -> None:
    parser = scoring_parser("inspect", required=False)
    parser.add_argument("--top", type=int, default=10, help="how many layers to list (10)")
    arguments = parser.parse_args(argv)
    if bool(arguments.reference) != bool(arguments.text):
        raise QATError("--reference and --text go together: give both or neither.")
    if arguments.top < 1:
        raise QATError(f"--top {arguments.top} cannot work: use at least 1.")
    source, _ = open_sources(arguments, arguments.reference)
    is_float = arguments.reference and source.manifest is None
    lines = (
        ["Format: float, with no layer to rank"] if is_float else list(map(printable, describe_model(source)))
    )
    if arguments.reference:
        lines += _against_reference(arguments, source.manifest)
    say(*lines)


def _against_reference(arguments: argparse.Namespace, manifest: Manifest | None) -> Iterator[str]:
    scoring = Scoring(arguments)
    original, model = scoring.load_reference(), scoring.load_model()
    harm = manifest and measure_harm(original, model, scoring.rows, manifest.tied_to)
    results = scoring.results(Reference(original, scoring.rows), model)
    yield f"\n{results_table(results)}\n"
    if manifest and harm:
        modules = {name: original.get_submodule(name) for name in harm.by_layer}
        matrices = {name: oriented(module, module.weight) for name, module in modules.items()}
        shapes = {name: (matrix.shape[0], matrix.shape[1]) for name, matrix in matrices.items()}
        yield from describe_harm(harm, manifest, shapes, results[1].weight_bytes, arguments.top)
