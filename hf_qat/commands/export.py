"""`hf-qat export`: writes a saved model in another runtime's format."""

from collections.abc import Sequence

from hf_qat.commands import Parser
from hf_qat.export.run import EXPORTS, export


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="hf-qat export")
    parser.add_argument("model", help="a folder or Hub id that hf_qat saved")
    parser.add_argument("--target", required=True, metavar="|".join(EXPORTS), help="vLLM needs no export")
    parser.add_argument("--output", required=True, help="a file for gguf, otherwise a folder")
    arguments = parser.parse_args(argv)
    export(arguments.model, arguments.target, arguments.output)
    print(f"Wrote {arguments.output}. Every tensor read back equal to the model's.")
