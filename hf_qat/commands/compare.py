"""`hf-qat compare`: the results of finished runs, such as the three phases, in one table."""

import json
from collections.abc import Sequence
from pathlib import Path

from hf_qat.commands import Parser
from hf_qat.errors import QATError
from hf_qat.log import say
from hf_qat.recipe.output import RECORD_NAME
from hf_qat.reporting.comparison import comparison_table
from hf_qat.reporting.run import Run


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="hf-qat compare")
    parser.add_argument("folders", nargs="+", type=Path, help="outputs of runs; the first is the baseline")
    folders = parser.parse_args(argv).folders
    are_distinct = len({folder.name for folder in folders}) == len(folders)
    say(comparison_table({folder.name if are_distinct else str(folder): _run(folder) for folder in folders}))


def _run(folder: Path) -> Run:
    try:
        return Run.from_dict(json.loads((folder / RECORD_NAME).read_text(encoding="utf-8")))
    except (OSError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise QATError(
            f"{folder} has no readable {RECORD_NAME}: give the output of a finished run."
        ) from error
