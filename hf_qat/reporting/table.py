"""Scores, tasks and answers as text and tables, for the terminal, the report and the card."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from hf_qat.evaluation.findings import Answer, Answered, TaskScore
from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scores import Change, Scores
from hf_qat.layers.summary import megabytes

FLOAT, SHIPPED, TEACHER = "float", "as shipped", "teacher"
"""Names for the reference: a float model, the model of ours that a run starts from, or another of ours."""
TWIN = "float fine-tune"
"""The same fine-tune without the grid."""
TRAINED = "trained"
TASKS_LEGEND = (
    "± is one standard error. An answer has flipped if one model has it right and the other wrong: "
    "lost went from right to wrong, and gained from wrong to right."
)


@dataclass(frozen=True)
class Result:
    """One model's size and scores on one file."""

    stage: str
    """The name of the candidate or reference, such as "calibrated". run.json has it under this key."""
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
    """A digest of the scored tokens, if the run's record has one."""
    results: list[Result]
    """The reference's result comes first."""

    @classmethod
    def of(cls, file: Scored, results: list[Result]) -> "Table":
        return cls(file.name, file.measure, file.digest, results)

    @property
    def reference(self) -> Result:
        return self.results[0]

    @property
    def start(self) -> Result:
        """The result of the model that the run started from."""
        return self.find(SHIPPED) or self.reference

    def find(self, name: str) -> Result | None:
        return next((result for result in self.results if result.stage == name), None)

    def __getitem__(self, name: str) -> Result:
        return {result.stage: result for result in self.results}[name]


def results_table(results: Sequence[Result]) -> str:
    return markdown_table(results_rows(results))


def results_rows(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """The cells of a results table, header first. The change is in perplexity, from the first result."""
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


def size_change_text(result: Result, before: Result) -> str:
    """Such as "3.5 times smaller". Empty if the weights' sizes are within 5%."""
    ratio = before.weight_bytes / max(1, result.weight_bytes)
    if 1 / 1.05 < ratio < 1.05:
        return ""
    return f"{max(ratio, 1 / ratio):.1f} times {'smaller' if ratio > 1 else 'larger'}"


def _with_error(value: float, error: float | None, style: str) -> str:
    return f"{value:{style}}" if error is None else f"{value:{style}} ± {error:{style}}"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The columns are also aligned for a terminal."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def task_rows(scores: Sequence[TaskScore], reference: str = "Reference") -> list[tuple[str, ...]]:
    """The cells of a table of tasks, header first."""
    rows: list[tuple[str, ...]] = [("Task", "Questions", reference, "This model", "Flipped")]
    for score in scores:
        name = f"{score.task} ({score.metric}{', as chats' * score.has_chat_template})"
        style = ".4g" if score.flipped is None else ".1%"
        figures = [
            _with_error(score.reference, score.reference_stderr, style),
            _with_error(score.model, score.model_stderr, style),
        ]
        flips = "-"
        if score.flipped is not None:
            flips = (
                f"{score.flipped:.1%} ({score.right_to_wrong:.1%} lost, {score.wrong_to_right:.1%} gained)"
            )
        rows.append((name, f"{score.questions:,}", *figures, flips))
    return rows


def tasks_text(scores: Sequence[TaskScore]) -> str:
    return f"\n{markdown_table(task_rows(scores))}\n\n{TASKS_LEGEND}"


def answers_text(answers: Sequence[Answered]) -> str:
    lines = []
    for each in answers:
        parts = {"prompt": each.prompt, "expected": each.expected}
        parts |= {"reference": _marked(each.reference), "model": _marked(each.model)}
        lines += ["", each.place]
        for label, text in parts.items():
            if text is not None:
                lines.append(f"  {label + ':':<11}{textwrap.indent(text, ' ' * 13).lstrip(' ')}")
    return "\n".join(lines)


def _marked(answer: Answer) -> str:
    return f"{answer.text} [cut]" if answer.is_cut else answer.text
