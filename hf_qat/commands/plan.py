"""`hf-qat plan` takes the recipe's flags and the launcher's --num_processes, and reads no weights."""

from collections.abc import Sequence

from hf_qat.commands import Parser
from hf_qat.recipe import parse_settings
from hf_qat.recipe.layout import take_layout
from hf_qat.recipe.planning import describe_needs


def main(argv: Sequence[str]) -> None:
    launcher = Parser(prog="hf-qat plan", add_help=False, allow_abbrev=False)
    launcher.add_argument("--num_processes", type=int, default=1)
    launch, flags = launcher.parse_known_args(argv)
    layout, settings = take_layout(parse_settings(["--output_dir=.", *flags]), launch.num_processes)
    for line in describe_needs(settings, layout):
        print(line)
