"""report.html: one page that explains a run, and needs neither network nor scripts."""

import json
import math
import re
from collections import Counter
from os.path import commonprefix
from pathlib import Path
from typing import Any

import jinja2
from jinja2.runtime import Context

from hf_qat.evaluation.findings import Answered
from hf_qat.layers.summary import megabytes
from hf_qat.reporting import charts
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import (
    FLOAT,
    TASKS_LEGEND,
    Result,
    Table,
    agreement_text,
    kl_text,
    perplexity_text,
    results_rows,
    size_change_text,
    task_rows,
)
from hf_qat.reporting.verdict import legend, name_of, verdict
from hf_qat.serialization.record import REPORT_NAME
from hf_qat.serialization.redaction import Redactor

_SHOWN_CHARACTERS = 2000
"""Of a longer prompt, only this much of its end is shown."""


class _Verbatim(str):
    """The user's own text, which is never uploaded, and so keeps what looks like a path."""


@jinja2.pass_context
def _made_public(context: Context, value: Any) -> Any:
    """Every value that the template prints passes through here, so no path or secret can be forgotten."""
    return context["public"].text(value) if type(value) is str else value


_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
    finalize=_made_public,
)
_PAGES.filters["verbatim"] = lambda text, public: _Verbatim(public.without_secrets(text))
_PAGES.filters["split_detail"] = lambda cell: re.split(r" (?=± |\()", cell, maxsplit=1)


def write_report(folder: Path, run: Run) -> None:
    public = Redactor(run.settings)
    reference = name_of(run, run.tables[0].reference)
    label = reference.removeprefix("the ").capitalize()
    page = _PAGES.get_template("report.html.jinja").render(
        public=public,
        run=run,
        headline=_headline(run),
        verdict=verdict,
        tiles=_tiles,
        results_rows=results_rows,
        bars=_bars,
        legend=legend(run),
        reference=reference,
        reference_label=label,
        tasks=task_rows(run.findings.tasks, label),
        tasks_legend=TASKS_LEGEND,
        shown_prompt=_shown_prompt,
        charts=charts,
        curves=charts.curves(run.log_history),
        error_map=charts.error_map(run.layer_errors),
        errors=sorted(run.layer_errors.items(), key=lambda item: -item[1]),
        samples=[(s.prompt, *_parted(public.text(s.float_text), public.text(s.text))) for s in run.samples],
        # A model that was fine-tuned, now or earlier, may answer any prompt with its training data.
        may_recite=run.objective == "finetune" or run.tables[0].reference.stage != FLOAT,
        settings={key: v if isinstance(v, str) else json.dumps(v) for key, v in public.settings.items()},
        command=public.command(run.script),
    )
    (folder / REPORT_NAME).write_text(page, encoding="utf-8")


def _headline(run: Run) -> str:
    if run.shortfall:
        return run.shortfall.partition(":")[0]
    pairs = [(table.start, table[run.kept]) for table in run.tables]
    if not all(math.isfinite(kept.scores.perplexity) for _, kept in pairs):
        return "The model's perplexity is not finite"
    start, kept = pairs[0]
    quality = _quality(start, kept) if len(pairs) == 1 else _quality_on_several(pairs)
    size = "A float baseline" if run.is_baseline else size_change_text(kept, start) or "The same size"
    return f"{size}, with {quality}"


def _quality(start: Result, kept: Result) -> str:
    change = kept.scores.change_from(start.scores)
    if change.is_within_error:
        return "no clear change in perplexity"
    if abs(change.share) < 0.5:
        return f"{abs(change.share):.1%} {'lower' if change.share < 0 else 'higher'} perplexity"
    before, after = (perplexity_text(each.scores, with_error=False) for each in (start, kept))
    return f"perplexity {'down' if change.share < 0 else 'up'} from {before} to {after}"


def _quality_on_several(pairs: list[tuple[Result, Result]]) -> str:
    changes = [kept.scores.change_from(start.scores) for start, kept in pairs]
    (first, count), *others = Counter(
        "not clearly changed" if each.is_within_error else "lower" if each.share < 0 else "higher"
        for each in changes
    ).items()
    rest = "".join(f", {outcome} on {number}" for outcome, number in others)
    return f"perplexity {first} on {count} of {len(pairs)} files{rest}"


def _tiles(run: Run, table: Table) -> list[tuple[str, str, str]]:
    start, kept, reference = table.start, table[run.kept], name_of(run, table.reference)
    tiles = [
        ("Perplexity", perplexity_text(kept.scores), f"from {perplexity_text(start.scores)}"),
        ("Weights", megabytes(kept.weight_bytes), f"from {megabytes(start.weight_bytes)}"),
        ("KL", kl_text(kept.scores), f"nats per token, from {reference}"),
        ("Same top token", agreement_text(kept.scores), f"as {reference}"),
    ]
    return tiles if run.objective == "distill" else tiles[:2]  # a fine-tune is meant to move


def _bars(run: Run, table: Table) -> tuple[str, list[tuple[str, str, float]]]:
    """The figure that the objective lowers: its name, and each model's value and share of the largest."""
    if run.objective == "distill":
        name = f"KL from {name_of(run, table.reference)}"
        values = [(each.stage, kl_text(each.scores), abs(each.scores.kl)) for each in table.results[1:]]
    else:
        name = "Perplexity"
        values = [
            (each.stage, perplexity_text(each.scores), each.scores.perplexity) for each in table.results
        ]
    largest = max((value for *_, value in values if math.isfinite(value)), default=0) or 1
    return name, [(label, text, v / largest if math.isfinite(v) else 1) for label, text, v in values]


def _shown_prompt(answered: Answered) -> str:
    cut = len(answered.prompt) - _SHOWN_CHARACTERS
    return f"[{cut:,} characters] … {answered.prompt[cut:]}" if cut > 0 else answered.prompt


def _parted(theirs: str, ours: str) -> tuple[str, str, str]:
    """The whole words that both texts start with, and the rest of each."""
    shared = commonprefix([theirs, ours])  # noqa: RUF071
    if theirs != ours:
        shared = shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]
    return shared, theirs[len(shared) :], ours[len(shared) :]
