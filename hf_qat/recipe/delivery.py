"""What a finished run leaves beside its model, and what it says at the end."""

import shutil
from pathlib import Path

from hf_qat.errors import GateMissed
from hf_qat.export.run import EXPORTS, export
from hf_qat.formats.folder import read_manifest, writing_to
from hf_qat.recipe.settings import RecipeOptions
from hf_qat.recipe.sizing import parse_size
from hf_qat.reporting.card import write_run_card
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


def write_exports(folder: Path, targets: list[str]) -> list[str]:
    """Returns their names. vLLM needs none."""
    names = {target: _EXPORT_NAMES[target] for target in targets if target in EXPORTS}
    for draft in folder.glob(".exporting-*"):  # of a run that was killed
        shutil.rmtree(draft)
    for target, name in names.items():
        export(str(folder), target, folder / name)
    return list(names.values())


def describe(folder: Path, run: Run) -> None:
    with writing_to(folder):
        write_run_card(folder, read_manifest(folder), run)
        write_report(folder, run)


def announce(folder: Path, run: Run) -> None:
    print(f"\nScored on {run.scored_on}, from the saved files:\n\n{results_table(run.results)}\n")
    print(f"Kept the {run.kept} model, the best on held-out text, in {folder}")
    print(*run.gates, f"The report is {folder / 'report.html'}", sep="\n")


def require_gates(run: Run, would_push: bool) -> None:
    if missed := [str(gate) for gate in run.gates if not gate.passed]:
        remedy = "more --train_tokens" if run.is_baseline else "more --train_tokens or more bits"
        raise GateMissed(
            f"{'; '.join(missed)}. The model is kept{' but not pushed' * would_push}: try {remedy}."
        )
