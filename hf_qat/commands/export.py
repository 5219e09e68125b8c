"""`hf-qat export`: writes a saved model in another runtime's format."""

from collections.abc import Sequence

from hf_qat.commands import Parser, open_sources
from hf_qat.errors import QATError
from hf_qat.log import say
from hf_qat.recipe.output import RECORD_NAME, is_saved_over
from hf_qat.reporting.card import outcome_of
from hf_qat.reporting.run import Run
from hf_qat.serialization.card import Outcome
from hf_qat.serialization.folder import read_json
from hf_qat.serialization.source import Source
from hf_qat.targets.table import EXPORTS, export


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="hf-qat export")
    parser.add_argument("model", help="a folder or Hub id that hf_qat saved")
    parser.add_argument("--target", required=True, metavar="|".join(EXPORTS), help="vLLM needs no export")
    parser.add_argument("--output", required=True, help="a file for gguf, otherwise a folder")
    parser.add_source_flags()
    arguments = parser.parse_args(argv)
    source = open_sources(arguments)[0]
    export(source, arguments.target, arguments.output, _outcome(source))
    say(f"Wrote {arguments.output}. Every tensor read back equal to the model's.")


def _outcome(source: Source) -> Outcome | None:
    """Of the run that made the model."""
    if source.folder is None:
        return None
    try:
        run = Run.from_dict(record := read_json(source.folder / RECORD_NAME))
    except QATError:  # a checkpoint, a copy or a download has none
        return None
    return None if is_saved_over(record, source.folder) else outcome_of(run, source.require_manifest())
