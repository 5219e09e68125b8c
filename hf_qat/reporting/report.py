"""report.html: one page that explains a run, and needs neither network nor scripts."""

import json
import math
from importlib.resources import files
from os.path import commonprefix
from pathlib import Path
from typing import Any

import jinja2

from hf_qat.formats.public import Public
from hf_qat.formats.record import REPORT_NAME
from hf_qat.layers.summary import megabytes
from hf_qat.reporting import charts
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import change, results_rows


def write_report(folder: Path, run: Run) -> None:
    public = Public(run.settings)
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        # Every value passes through here, so none can be forgotten.
        finalize=lambda value: public.text(value) if type(value) is str else value,
    )
    environment.filters["name"] = public.name
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    header, *rows = results_rows(run.results)
    page = template.render(
        run=run,
        headline=_headline(run),
        tiles=_tiles(run),
        header=header,
        stages=zip(rows, run.results, strict=True),
        bars=_bars(run),
        charts=charts,
        curves=charts.curves(run.log_history),
        error_map=charts.error_map(run.layer_errors),
        errors=sorted(run.layer_errors.items(), key=lambda item: -item[1]),
        samples=[(s.prompt, *_parted(public.text(s.float_text), public.text(s.text))) for s in run.samples],
        settings={key: _shown(value) for key, value in public.settings.items()},
        command=public.command(run.script),
    )
    (folder / REPORT_NAME).write_text(page, encoding="utf-8")


def _headline(run: Run) -> str:
    original, kept = run.results[0], run.result
    before, after = original.scores.perplexity, kept.scores.perplexity
    if run.is_baseline:
        return f"A float baseline with a perplexity of {after:.2f}, from {before:.2f}"
    size = f"{original.weight_bytes / max(1, kept.weight_bytes):.1f} times smaller"
    if not math.isfinite(after / before):
        return f"{size}, but its perplexity is not finite"
    return f"{size}, with {abs(after / before - 1):.1%} {'lower' if after < before else 'higher'} perplexity"


def _tiles(run: Run) -> list[tuple[str, str, str]]:
    original, scores = run.results[0], run.result.scores
    before = original.scores.perplexity
    tiles = [
        ("Perplexity", f"{scores.perplexity:.2f}", f"{change(scores.perplexity, before)} from {before:.2f}"),
        ("Weights", megabytes(run.result.weight_bytes), f"from {megabytes(original.weight_bytes)}"),
        ("KL", f"{abs(scores.kl):.4f}", "nats per token"),
        ("Same top token", f"{scores.top1_agreement:.1%}", "as the float model"),
    ]
    return tiles[:2] if run.is_baseline else tiles


def _bars(run: Run) -> tuple[str, list[tuple[str, str, float]]]:
    """The figure that the objective lowers: its name, and each stage's value and share of the largest."""
    if run.objective == "distill" and not run.is_baseline:
        name, digits, values = (
            "KL from the float model",
            4,
            [(r.stage, abs(r.scores.kl)) for r in run.results[1:]],
        )
    else:
        name, digits, values = "Perplexity", 2, [(r.stage, r.scores.perplexity) for r in run.results]
    largest = max((value for _, value in values if math.isfinite(value)), default=0) or 1
    return name, [(stage, f"{v:.{digits}f}", v / largest if math.isfinite(v) else 1) for stage, v in values]


def _parted(theirs: str, ours: str) -> tuple[str, str, str]:
    """The whole words that both texts start with, and the rest of each."""
    shared = commonprefix([theirs, ours])  # noqa: RUF071
    if theirs != ours:
        shared = shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]
    return shared, theirs[len(shared) :], ours[len(shared) :]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
