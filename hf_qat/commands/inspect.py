"""`hf-qat inspect`: shows what a saved model holds."""

from collections.abc import Sequence

from hf_qat.commands.eval import score, scoring_parser
from hf_qat.errors import QATError
from hf_qat.formats.folder import require_manifest
from hf_qat.reporting.inspection import describe_model
from hf_qat.reporting.table import results_table


def main(argv: Sequence[str]) -> None:
    arguments = scoring_parser("inspect", required=False).parse_args(argv)
    if bool(arguments.reference) != bool(arguments.text):
        raise QATError("--reference and --text go together: give both or neither.")
    lines = list(describe_model(arguments.model, require_manifest(arguments.model)))
    if arguments.reference:
        lines += ["", results_table(score(arguments))]
    print("\n".join(lines))
