"""Turns the recorded results into the tables of docs/grids.md."""

from itertools import groupby

from benchmarks.formats.cases import Case
from benchmarks.formats.results import Results, rival
from benchmarks.pages import DOCS, write_tables
from benchmarks.quality.cases import OURS
from hf_qat.layers.summary import megabytes


def write_report(results: Results) -> None:
    groups = groupby(results, lambda case: (case.model, case.is_gguf))
    text = "\n".join(_table(list(cases), results) for _, cases in groups)
    print(text)
    write_tables(DOCS / "grids.md", text)


def _table(cases: list[Case], results: Results) -> str:
    scored = {text for case in cases for text in results[case]["scores"]}
    texts, is_gguf = sorted(scored, key=lambda text: (text != "WikiText", text.lower())), cases[0].is_gguf
    figures = [*(f"KL, {text}" for text in texts), "Our KL over it"]
    columns = ["Size", *figures, "Our speed over it"] if is_gguf else figures
    lines = [
        f"### {cases[0].model_name}, {'GGUF' if is_gguf else 'FP4'}\n",
        f"| Method | {' | '.join(columns)} | CPU seconds |",
        "|---|" + "--:|" * (len(columns) + 1),
    ]
    for case in sorted(cases, key=lambda case: -results[case]["bytes"]) if is_gguf else cases:
        result, scores = results[case], results[case]["scores"]
        kl_ratio, speed_ratios = _ratios(case, results)
        cells = [*(f"{scores[text]['kl']:.4f}" if text in scores else "" for text in texts), kl_ratio]
        cells = [megabytes(result["bytes"]), *cells, speed_ratios] if is_gguf else cells
        lines.append(f"| {_label(case)} | {' | '.join(cells)} | {result['cpu_seconds']:,} |")
    return "\n".join(lines) + "\n"


def _label(case: Case) -> str:
    label = ", ".join(filter(None, [case.method, case.format, case.variant]))
    if case.method == OURS and case.is_gguf:
        whose = f"{case.variant}'s " * bool(case.variant)
        label = f"{OURS}, in the size of {whose}{case.format}"
    return f"**{label}**" if case.method == OURS else label


def _ratios(peer: Case, results: Results) -> tuple[str, str]:
    """Our KL over the peer's on the text where we do worst, and our speeds for prompts and for replies."""
    if peer.method == OURS or (case := rival(peer, results)) is None:
        return "", ""
    ours, theirs = results[case]["scores"], results[peer]["scores"]
    kls = [ours[text]["kl"] / theirs[text]["kl"] for text in ours.keys() & theirs.keys()]
    speed = results[case].get("speed", {}).get(peer.name)
    return f"{max(kls):.2f}" if kls else "", f"{speed['prompt']:.2f}, {speed['reply']:.2f}" if speed else ""
