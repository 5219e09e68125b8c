"""The model card of a finished run."""

from dataclasses import asdict
from pathlib import Path

from hf_qat.formats import card
from hf_qat.formats.manifest import Manifest
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import results_rows


def write_run_card(folder: Path, manifest: Manifest | None, run: Run) -> None:
    """`manifest` is None for a float baseline."""
    scores = run.result.scores
    outcome = card.Outcome(
        source=run.source,
        objective=run.objective,
        scored_on=run.scored_on,
        window_length=run.window_length,
        kept=run.kept,
        table=results_rows(run.results),
        metrics={"perplexity": scores.perplexity} if run.is_baseline else asdict(scores),
        gates=list(map(str, run.gates)),
        script=run.script,
        settings=run.settings,
        exports=run.exports,
    )
    card.write_card(folder, manifest, outcome)
