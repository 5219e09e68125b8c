"""What a finished run leaves beside its model, and what it says at the end."""

import shutil
from pathlib import Path

from hf_qat.errors import GateMissed, printable
from hf_qat.export.run import EXPORT_NAMES, export
from hf_qat.formats.ancestor import Ancestor
from hf_qat.formats.folder import CARD_NAME, writing_to
from hf_qat.formats.record import REPORT_NAME
from hf_qat.formats.replacing import staged
from hf_qat.formats.source import Source
from hf_qat.log import say
from hf_qat.recipe.settings import RecipeOptions
from hf_qat.recipe.sizing import parse_size
from hf_qat.reporting.card import describe_exports, run_card
from hf_qat.reporting.report import write_report
from hf_qat.reporting.run import Gate, Run
from hf_qat.reporting.table import results_table
from hf_qat.reporting.verdict import legend, verdict


def gates_of(options: RecipeOptions, run: Run) -> list[Gate]:
    """The limits on scores hold for each scored file."""
    gates = []
    for table in run.tables:
        scores, file = table[run.kept].scores, table.scored_on if len(run.tables) > 1 else None
        limits = {
            "max_perplexity": (options.max_perplexity, scores.perplexity),
            "max_kl": (options.max_kl, scores.kl),
        }
        gates += [
            Gate(name, limit, value, value <= limit, file) for name, (limit, value) in limits.items() if limit
        ]
    if options.max_size:
        limit, size = parse_size(options.max_size), run.result.weight_bytes
        gates.append(Gate("max_size", limit, size, size <= limit))
    return gates


def write_exports(saved: Source, targets: list[str]) -> list[str]:
    """Returns their names. vLLM needs none."""
    folder = Path(saved.location)
    names = {target: EXPORT_NAMES[target] for target in targets if target in EXPORT_NAMES}
    for draft in folder.glob(".exporting-*"):  # of a run that was killed
        shutil.rmtree(draft)
    for target, name in names.items():
        export(saved, target, folder / name)
    return list(names.values())


def describe(folder: Path, run: Run, ancestor: Ancestor | None) -> None:
    """The card and the report. One that the user has edited stays."""
    with writing_to(folder), staged(folder) as scratch:
        describe_exports(folder, run, ancestor)
        (scratch / CARD_NAME).write_bytes(run_card(folder, run, ancestor).encode())
        write_report(scratch, run)


def is_described(folder: Path) -> bool:
    return all((folder / name).exists() for name in (CARD_NAME, REPORT_NAME))


def announce(folder: Path, run: Run) -> None:
    for table in run.tables:
        say(f"\nScored on {printable(table.scored_on)} ({table.measure}), from the saved files:\n")
        say(results_table(table.results), "", verdict(run, table))
    say("", legend(run), f"Kept the {run.kept} model, the best on held-out data, in {folder}")
    say(*map(str, run.gates), f"The report is {folder / REPORT_NAME}")


def require_success(run: Run, would_push: bool) -> None:
    """A fine-tune has to have learned its data, and any run to meet its gates."""
    fate = f"The model is kept{' but not pushed' * would_push}"
    if run.shortfall is not None:
        remedy = (
            "another --learning_rate, or more data" if run.ran_away_at is None else "a lower --learning_rate"
        )
        raise GateMissed(f"{run.shortfall} {fate}: try {remedy}.")
    if missed := [gate for gate in run.gates if not gate.passed]:
        more = "more data or --num_train_epochs" if run.objective == "finetune" else "more --train_tokens"
        remedy = more + ", or more bits" * (not run.is_baseline)
        if run.objective == "finetune" and any(gate.name == "max_kl" for gate in missed):
            remedy = "a higher --distill_weight or a lower --learning_rate, since KL grows as a model learns"
        raise GateMissed(f"{'; '.join(map(str, missed))}. {fate}: try {remedy}.")
