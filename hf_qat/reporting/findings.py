"""The answers to prompts and the table of tasks, in words for a terminal or a page."""

import textwrap
from collections.abc import Sequence

from hf_qat.evaluation.findings import Answer, Answered, TaskScore
from hf_qat.reporting.table import markdown_table

TASKS_LEGEND = (
    "± is one standard error. An answer has flipped if one model has it right and the other wrong: "
    "lost went from right to wrong, and gained from wrong to right."
)


def task_rows(scores: Sequence[TaskScore], reference: str = "Reference") -> list[tuple[str, ...]]:
    """With a header."""
    rows: list[tuple[str, ...]] = [("Task", "Questions", reference, "This model", "Flipped")]
    for score in scores:
        name = f"{score.task} ({score.metric}{', as chats' * score.has_chat_template})"
        style = ".4g" if score.flipped is None else ".1%"
        figures = [
            f"{value:{style}}" if error is None else f"{value:{style}} ± {error:{style}}"
            for value, error in ((score.reference, score.reference_stderr), (score.model, score.model_stderr))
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
