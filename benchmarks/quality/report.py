"""Turns the recorded results into the tables and the plot of docs/quality.md."""

import json
from collections.abc import Iterator
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.pages import DOCS, write_tables
from benchmarks.quality.cases import CASES, INSTRUCT, OURS, ROUND_TO_NEAREST, TOKENS, Case

RESULTS = Path(__file__).with_name("results.json")
_PAGE = DOCS / "quality.md"
_MAIN_TEXT = "WikiText"


def read_results() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def write_report() -> None:
    results = read_results()
    measured = {case: results[case.name] for case in CASES if case.name in results}
    tables = [
        _table(
            model, bits, {case: r for case, r in measured.items() if (case.model, case.bits) == (model, bits)}
        )
        for model, bits in dict.fromkeys((case.model, case.bits) for case in measured)
    ]
    text = "\n".join(tables)
    print(text)
    write_tables(_PAGE, f"{text}\n![KL against time](quality.png)\n")
    _plot({case: result for case, result in measured.items() if case.model == INSTRUCT and case.is_plain})


def _rows(results: dict[Case, Any]) -> Iterator[tuple[Case, str, dict[str, Any]]]:
    for case, result in results.items():
        for stage, figures in result["stages"].items():
            label = case.method if stage == "final" else f"{case.method}, {stage} only"
            notes = [case.variant, "" if case.seed == Case.seed else f"seed {case.seed}"]
            yield case, ", ".join(filter(None, [label, *notes])), figures


def _table(model: str, bits: int, results: dict[Case, Any]) -> str:
    scored = {text for _, _, figures in _rows(results) for text in figures["scores"]}
    texts = sorted(scored, key=lambda text: (not text.startswith(_MAIN_TEXT), text.lower()))
    first = texts[0]
    kl_columns = " | ".join(f"KL, {text}" for text in texts)
    marks = _machine_marks(results)
    machines = "; ".join(f"{mark}{machine}" for machine, mark in marks.items())
    lines = [
        f"### {model.rpartition('/')[2]}, {bits} bits\n",
        f"Timed on: {machines}. Perplexity and top token are on {first}.\n",
        f"| Method | Tokens | {kl_columns} | Perplexity | Same top token | Seconds |",
        "|---|" + "--:|" * (len(texts) + 4),
    ]
    for case, label, figures in _rows(results):
        scores = figures["scores"]
        cells = [
            label,
            "0" if case.method == ROUND_TO_NEAREST else f"{case.tokens:,}",
            *(f"{scores[text]['kl']:.4f}" if text in scores else "" for text in texts),
            f"{scores[first]['perplexity']:.2f}" if first in scores else "",
            f"{scores[first]['top1_agreement']:.1%}" if first in scores else "",
            f"{marks[results[case]['machine']]}{figures['seconds']:,}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, *_spread(results, texts), *_sizes(results)]) + "\n"


def _sizes(results: dict[Case, Any]) -> Iterator[str]:
    for case, result in results.items():
        if case.is_plain and (size := result["stages"]["final"].get("bytes")):
            yield f"\nOur saved weights take {size / 1e6:.1f} MB."
            return


def _machine_marks(results: dict[Case, Any]) -> dict[str, str]:
    """A letter for each machine of a table that has several, to show which of its times can be compared."""
    machines = sorted({result["machine"] for result in results.values()})
    return {
        machine: f"({ascii_lowercase[index]}) " if len(machines) > 1 else ""
        for index, machine in enumerate(machines)
    }


def _spread(results: dict[Case, Any], texts: list[str]) -> Iterator[str]:
    runs = [
        result["stages"]["final"]["scores"]
        for case, result in results.items()
        if (case.method, case.tokens, case.variant) == (OURS, TOKENS, "")
    ]
    if len(runs) > 1:
        kls = {text: [run[text]["kl"] for run in runs] for text in texts if all(text in run for run in runs)}
        ranges = ", ".join(f"{min(each):.4f} to {max(each):.4f} on {text}" for text, each in kls.items())
        yield f"\nOver {len(runs)} seeds, each of which writes its own text, our KL is {ranges}."


def _plot(results: dict[Case, Any]) -> None:
    """Plots KL against time, for the machine with the most results: times do not compare across machines."""
    machines = [result["machine"] for result in results.values()]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for case, result in results.items():
        final = result["stages"]["final"]
        is_shown = result["machine"] == max(machines, key=machines.count)
        if is_shown and _MAIN_TEXT in final["scores"]:
            point = (final["seconds"], final["scores"][_MAIN_TEXT]["kl"])
            label = f"{OURS}, {case.tokens // 1000}k tokens" if case.method == OURS else case.method
            axes.plot(*point, "o", color="tab:blue" if case.method == OURS else "dimgray")
            axes.annotate(label, point, xytext=(6, 3), textcoords="offset points")
    axes.set(xlabel="Seconds", ylabel=f"KL from the float model, {_MAIN_TEXT}", yscale="log")
    axes.set_title("SmolLM2-135M-Instruct at 4 bits: lower is closer")
    axes.set_xlim(0, 1.3 * axes.get_xlim()[1])
    axes.set_yticks([0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4])
    axes.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    figure.savefig(_PAGE.with_suffix(".png"), dpi=110)
