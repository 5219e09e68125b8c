"""The cards of a finished run: the model's, and that of its export's folder."""

from pathlib import Path

from hf_qat.reporting.run import Run
from hf_qat.reporting.table import SHIPPED, TASKS_LEGEND, TRAINED, Table, results_rows, task_rows
from hf_qat.reporting.verdict import legend, verdict
from hf_qat.serialization.ancestor import Ancestor
from hf_qat.serialization.card import Figures, Outcome, ScoredFile, model_card
from hf_qat.serialization.folder import read_manifest
from hf_qat.serialization.lineage import FINE_TUNED
from hf_qat.serialization.manifest import Manifest
from hf_qat.targets.table import EXPORT_NAMES, working_targets


def run_card(folder: Path, run: Run, ancestor: Ancestor | None) -> str:
    """The card of the model in `folder`, which may be a float baseline."""
    manifest = read_manifest(folder)
    targets = working_targets(folder) if manifest else []
    return model_card(folder, manifest, ancestor, targets, outcome_of(run, manifest))


def outcome_of(run: Run, manifest: Manifest | None) -> Outcome:
    """What a card says of a run. It has figures only, and never the user's chats or prompts."""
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
