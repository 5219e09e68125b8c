"""The model card of a finished run."""

from dataclasses import asdict
from pathlib import Path

from hf_qat.formats import card
from hf_qat.formats.ancestor import Ancestor
from hf_qat.formats.folder import read_manifest
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import results_rows


def run_card(folder: Path, run: Run, ancestor: Ancestor | None) -> str:
    """For the model in `folder`, which may be a float baseline."""
    scores = run.result.scores
    outcome = card.Outcome(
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
    return card.model_card(folder, read_manifest(folder), ancestor, outcome)
