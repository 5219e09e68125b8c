"""What the model and its reference made of the user's prompts, the worst chats and the tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Question:
    """One of the user's prompts, or a worst chat up to its last reply."""

    place: str
    """The file's name and the line."""
    prompt: str
    ids: list[int]
    """The tokens that a model goes on from."""
    expected: str | None = None
    file: str | None = None
    """For one of the worst chats, the scored file that it is in."""
    figures: dict[str, float] = field(default_factory=dict)
    """For one of the worst chats, its `perplexity`, `reference_perplexity` and `kl`."""


@dataclass(frozen=True)
class Answer:
    text: str
    is_cut: bool = False
    """Whether generation stopped before the model had ended its turn."""


@dataclass(frozen=True)
class Answered:
    """A `Question`, with both answers in the place of its tokens."""

    place: str
    prompt: str
    expected: str | None
    reference: Answer
    model: Answer
    file: str | None = None
    figures: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Answered":
        return cls(**{**record, **{side: Answer(**record[side]) for side in ("reference", "model")}})


@dataclass(frozen=True)
class TaskScore:
    """One metric of a task or group. A standard error is None where the harness gives none."""

    task: str
    metric: str
    questions: int
    reference: float
    reference_stderr: float | None
    model: float
    model_stderr: float | None
    right_to_wrong: float | None = None
    """A share of the questions. None unless the metric marks each answer as right or wrong."""
    wrong_to_right: float | None = None
    flipped: float | None = None
    """The sum of those two shares."""
    has_chat_template: bool = False


@dataclass(frozen=True)
class Findings:
    """A run's answers and task scores. Answers hold the user's own text, so uploads leave them out."""

    prompts: list[Answered] = field(default_factory=list)
    worst: list[Answered] = field(default_factory=list)
    tasks: list[TaskScore] = field(default_factory=list)
    unanswered: list[Question] = field(default_factory=list)
    """The worst chats, from when the model is delivered until both models have answered them."""
    asked: dict[str, str] = field(default_factory=dict)
    """Digests of what `prompts` and `tasks` were made from, so that they are not made twice."""

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Findings":
        return cls(
            prompts=[Answered.from_dict(each) for each in record.get("prompts", [])],
            worst=[Answered.from_dict(each) for each in record.get("worst", [])],
            tasks=[TaskScore(**each) for each in record.get("tasks", [])],
            unanswered=[Question(**each) for each in record.get("unanswered", [])],
            asked=dict(record.get("asked", {})),
        )
