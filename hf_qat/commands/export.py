"""`hf-qat export`: writes a saved model in another runtime's format."""

from collections.abc import Sequence

from hf_qat.commands import Parser, open_sources
from hf_qat.export.run import EXPORTS, export
from hf_qat.log import say


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="hf-qat export")
    parser.add_argument("model", help="a folder or Hub id that hf_qat saved")
    parser.add_argument("--target", required=True, metavar="|".join(EXPORTS), help="vLLM needs no export")
    parser.add_argument("--output", required=True, help="a file for gguf, otherwise a folder")
    parser.add_source_flags()
    arguments = parser.parse_args(argv)
    export(open_sources(arguments)[0], arguments.target, arguments.output)
    say(f"Wrote {arguments.output}. Every tensor read back equal to the model's.")
