"""The table of results that closes a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scores import Change, Scores
from hf_qat.layers.summary import megabytes

FLOAT, SHIPPED, TEACHER = "float", "as shipped", "teacher"
"""What the reference is: a float model, the model of ours that a run starts from, or another of ours."""
TWIN = "float fine-tune"
"""The same fine-tune without the grid."""
TRAINED = "trained"


@dataclass(frozen=True)
class Result:
    stage: str
    weight_bytes: int
    scores: Scores


@dataclass(frozen=True)
class Table:
    """The models' results on one file."""

    scored_on: str
    """The last part of the file's path, or "held-out text"."""
    measure: str
    """Such as "the replies of 20 chats" or "16 windows of 512 tokens"."""
    digest: str | None
    """Of the scored tokens. Runs of the first releases have none."""
    results: list[Result]
    """The reference first."""

    @classmethod
    def of(cls, file: Scored, results: list[Result]) -> "Table":
        return cls(file.name, file.measure, file.digest, results)

    @property
    def reference(self) -> Result:
        return self.results[0]

    def find(self, stage: str) -> Result | None:
        return next((result for result in self.results if result.stage == stage), None)

    def __getitem__(self, stage: str) -> Result:
        return {result.stage: result for result in self.results}[stage]


def results_table(results: Sequence[Result]) -> str:
    return markdown_table(results_rows(results))


def results_rows(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """With a header. The change is in perplexity, from the first result."""
    rows: list[tuple[str, ...]] = [("Model", "Weights", "Perplexity", "Change", "KL", "Same top token")]
    for result in results:
        scores = result.scores
        figures = ["-"] * 3
        if result is not results[0]:
            change = scores.change_from(results[0].scores)
            figures = [change_text(change), kl_text(scores), agreement_text(scores)]
        rows.append((result.stage, megabytes(result.weight_bytes), perplexity_text(scores), *figures))
    return rows if len(results) > 1 else [row[:3] for row in rows]


def perplexity_text(scores: Scores, with_error: bool = True) -> str:
    style = ".3f" if scores.perplexity < 10 else ".2f" if scores.perplexity < 1e5 else ".2e"
    return _with_error(scores.perplexity, scores.perplexity_error if with_error else None, style)


def kl_text(scores: Scores) -> str:
    return _with_error(abs(scores.kl), scores.kl_error, ".4f")


def agreement_text(scores: Scores) -> str:
    return _with_error(scores.top1_agreement, scores.top1_agreement_error, ".1%")


def change_text(change: Change) -> str:
    if not math.isfinite(change.share):
        return "not finite"
    if change.share >= 9:
        return _with_error(change.share + 1, change.error, ".1f" if change.share < 1e5 else ".1e") + " times"
    return "+" * (change.share >= 0) + _with_error(change.share, change.error, ".2%")


def _with_error(value: float, error: float | None, style: str) -> str:
    return f"{value:{style}}" if error is None else f"{value:{style}} ± {error:{style}}"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The columns are also aligned for a terminal."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
