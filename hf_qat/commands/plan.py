"""`hf-qat plan` takes the recipe's flags, but writes nothing."""

from collections.abc import Sequence

from hf_qat.recipe import parse_settings
from hf_qat.recipe.planning import describe_needs


def main(argv: Sequence[str]) -> None:
    for line in describe_needs(parse_settings(["--output_dir=.", *argv])):
        print(line)
