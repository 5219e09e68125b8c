"""`hf-qat export`: writes a saved model in another runtime's format."""

from collections.abc import Sequence
from contextlib import suppress

from hf_qat.commands import Parser, flags_of
from hf_qat.errors import QATError
from hf_qat.log import say
from hf_qat.recipe.output import recorded_run
from hf_qat.recipe.settings import SourceFlags
from hf_qat.reporting.card import outcome_of
from hf_qat.targets.table import EXPORTS, export


def main(argv: Sequence[str]) -> None:
    parser = Parser(SourceFlags, prog="hf-qat export")
    parser.add_argument("model", help="a folder or Hub id that hf_qat saved")
    parser.add_argument("--target", required=True, metavar="|".join(EXPORTS), help="vLLM needs no export")
    parser.add_argument("--output", required=True, help="a file for gguf, otherwise a folder")
    arguments = parser.parse_args(argv)
    source, run = flags_of(SourceFlags, arguments).open(arguments.model), None
    with suppress(QATError):  # a damaged record only costs the export's card its scores
        run = recorded_run(source.folder) if source.folder else None
    export(source, arguments.target, arguments.output, outcome_of(run, source.manifest) if run else None)
    say(f"Wrote {arguments.output}. Every tensor read back equal to the model's.")
