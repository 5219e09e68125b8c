"""The table of results that closes a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hf_qat.evaluation.scoring import Scores
from hf_qat.layers.summary import megabytes


@dataclass(frozen=True)
class Result:
    stage: str
    weight_bytes: int
    scores: Scores


def results_table(results: Sequence[Result]) -> str:
    return markdown_table(results_rows(results))


def results_rows(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """With a header."""
    rows: list[tuple[str, ...]] = [("Model", "Weights", "Perplexity", "KL", "Same top token")]
    for result in results:
        scores = result.scores
        figures = (f"{scores.perplexity:.2f}", f"{abs(scores.kl):.4f}", f"{scores.top1_agreement:.1%}")
        rows.append((result.stage, megabytes(result.weight_bytes), *figures))
    return rows


def change(value: float, before: float) -> str:
    return f"{value / before - 1:+.2%}" if math.isfinite(value / before) else "not finite"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The columns are also aligned for a terminal."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
