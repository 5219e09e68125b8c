"""What a finished run leaves beside its model, and what it says at the end."""

import shutil
from pathlib import Path

from hf_qat.errors import GateMissed, printable
from hf_qat.export.run import EXPORTS, export
from hf_qat.formats.ancestor import Ancestor
from hf_qat.formats.folder import CARD_NAME, writing_to
from hf_qat.formats.record import REPORT_NAME
from hf_qat.formats.replacing import staged
from hf_qat.formats.source import Source
from hf_qat.log import say
from hf_qat.recipe.settings import RecipeOptions
from hf_qat.recipe.sizing import parse_size
from hf_qat.reporting.card import run_card
from hf_qat.reporting.report import write_report
from hf_qat.reporting.run import Gate, Run
from hf_qat.reporting.table import Result, results_table

_EXPORT_NAMES = {"gguf": "model.gguf", "gptq": "gptq"}


def gates_of(options: RecipeOptions, result: Result) -> list[Gate]:
    limits = {
        "max_perplexity": (options.max_perplexity, result.scores.perplexity),
        "max_kl": (options.max_kl, result.scores.kl),
        "max_size": (parse_size(options.max_size) if options.max_size else None, result.weight_bytes),
    }
    return [Gate(name, limit, value, value <= limit) for name, (limit, value) in limits.items() if limit]


def write_exports(saved: Source, targets: list[str]) -> list[str]:
    """Returns their names. vLLM needs none."""
    folder = Path(saved.location)
    names = {target: _EXPORT_NAMES[target] for target in targets if target in EXPORTS}
    for draft in folder.glob(".exporting-*"):  # of a run that was killed
        shutil.rmtree(draft)
    for target, name in names.items():
        export(saved, target, folder / name)
    return list(names.values())


def describe(folder: Path, run: Run, ancestor: Ancestor | None) -> None:
    """The card and the report. One that the user has edited stays."""
    with writing_to(folder), staged(folder) as scratch:
        (scratch / CARD_NAME).write_bytes(run_card(folder, run, ancestor).encode())
        write_report(scratch, run)


def is_described(folder: Path) -> bool:
    return all((folder / name).exists() for name in (CARD_NAME, REPORT_NAME))


def announce(folder: Path, run: Run) -> None:
    say(f"\nScored on {printable(run.scored_on)}, from the saved files:\n\n{results_table(run.results)}\n")
    say(f"Kept the {run.kept} model, the best on held-out text, in {folder}")
    say(*map(str, run.gates), f"The report is {folder / REPORT_NAME}")


def require_gates(run: Run, would_push: bool) -> None:
    if missed := [str(gate) for gate in run.gates if not gate.passed]:
        remedy = "more --train_tokens" if run.is_baseline else "more --train_tokens or more bits"
        raise GateMissed(
            f"{'; '.join(missed)}. The model is kept{' but not pushed' * would_push}: try {remedy}."
        )
