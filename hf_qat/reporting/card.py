"""The model card of a finished run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_qat.formats import card
from hf_qat.formats.manifest import Manifest
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import Result, results_rows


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


def write_card(
    folder: Path,
    manifest: Manifest,
    results: Sequence[Result],
    kept: str,
    text: str,
    settings: Mapping[str, Any],
) -> None:
    length = settings.get("max_length", 512)
    run = Run(
        str(manifest.base_model),
        settings["objective"],
        list(results),
        kept,
        text,
        length,
        settings=dict(settings),
    )
    write_run_card(folder, manifest, run)
