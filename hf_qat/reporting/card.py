"""The cards of a finished run: the model's, and that of its export's folder."""

from pathlib import Path

from hf_qat.export.run import EXPORT_NAMES, working_targets
from hf_qat.formats.ancestor import Ancestor
from hf_qat.formats.card import Figures, Outcome, ScoredFile, export_card, model_card
from hf_qat.formats.folder import CARD_NAME, read_manifest, require_manifest
from hf_qat.formats.lineage import FINE_TUNED
from hf_qat.formats.manifest import Manifest
from hf_qat.formats.replacing import staged
from hf_qat.reporting.findings import TASKS_LEGEND, task_rows
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import SHIPPED, TRAINED, Table, results_rows
from hf_qat.reporting.verdict import legend, verdict


def run_card(folder: Path, run: Run, ancestor: Ancestor | None) -> str:
    """For the model in `folder`, which may be a float baseline."""
    manifest = read_manifest(folder)
    targets = working_targets(folder) if manifest else []
    return model_card(folder, manifest, ancestor, targets, outcome_of(run, manifest))


def describe_exports(folder: Path, run: Run, ancestor: Ancestor | None) -> None:
    """Adds the run's results to the card of its GPTQ export, unless the user has edited that."""
    if (name := EXPORT_NAMES["gptq"]) in run.exports and (folder / name).is_dir():
        manifest = require_manifest(folder)
        card = export_card(folder, manifest, ancestor, "gptq", name, outcome_of(run, manifest))
        with staged(folder / name) as scratch:
            (scratch / CARD_NAME).write_bytes(card.encode())


def outcome_of(run: Run, manifest: Manifest | None) -> Outcome:
    """Figures only: the user's chats and prompts are never in a card."""
    has_learned = run.objective == "finetune" and run.kept == TRAINED
    tasks = run.findings.tasks
    return Outcome(
        is_fine_tuned=has_learned or (manifest is not None and FINE_TUNED in manifest.settings),
        kept=run.kept,
        files=[_scored_file(run, table) for table in run.tables],
        legend=legend(run),
        has_shipped_row=run.tables[0].find(SHIPPED) is not None,
        gates=list(map(str, run.gates)),
        tasks=[
            Figures(each.task, f"{each.questions} questions", {each.metric: (each.model, each.model_stderr)})
            for each in tasks
        ],
        task_rows=task_rows(tasks) if tasks else [],
        tasks_legend=TASKS_LEGEND,
        script=run.script,
        settings=run.settings,
        hardware=run.hardware,
        exports=[target for target, name in EXPORT_NAMES.items() if name in run.exports],
    )


def _scored_file(run: Run, table: Table) -> ScoredFile:
    scores = table[run.kept].scores
    metrics = {"perplexity": (scores.perplexity, scores.perplexity_error)}
    if not run.is_baseline:
        metrics["kl"] = (scores.kl, scores.kl_error)
        metrics["top1_agreement"] = (scores.top1_agreement, scores.top1_agreement_error)
    figures = Figures(table.scored_on, table.measure, metrics)
    return ScoredFile(figures, verdict(run, table), results_rows(table.results))
