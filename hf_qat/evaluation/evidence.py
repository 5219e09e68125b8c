"""Evidence beyond the scores: how a model and its reference answer prompts and do on benchmark tasks."""

import gc
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError, first_line
from hf_qat.evaluation.findings import Answer, Answered, Findings, Question
from hf_qat.evaluation.generation import context_of, generate_answers, stop_tokens
from hf_qat.evaluation.prompts import read_prompts
from hf_qat.evaluation.tasks import Tasks
from hf_qat.flags import flag, list_flag
from hf_qat.kernels.device import release_freed_memory
from hf_qat.log import logger

Load = Callable[[], PreTrainedModel]
Value = TypeVar("Value")


@dataclass
class Evidence:
    """The flags that ask for evidence. None of them affects the weights."""

    prompts: str | None = flag("A file of your own prompts, for the model and its reference to answer.")
    max_new_tokens: int = flag("The most tokens in an answer.", 256)
    tasks: list[str] | None = list_flag("lm-evaluation-harness tasks: names, YAML files or folders of them.")  # noqa: RUF009
    task_limit: int | None = flag("Run only the first so many questions of each task.")
    task_chat_template: bool = flag("Put the tasks' questions into the model's chat template.", False)

    def __post_init__(self) -> None:
        for name in "max_new_tokens", "task_limit":
            if (value := getattr(self, name)) is not None and value < 1:
                raise QATError(f"--{name} {value} cannot work: use at least 1.")
        if self.prompts is not None and not self.prompts.strip():
            raise QATError("--prompts names no file: give one, or drop the flag.")
        if self.tasks is not None:
            words = ([word] if Path(word).exists() else word.split(",") for word in self.tasks)
            self.tasks = list(dict.fromkeys(name.strip() for each in words for name in each if name.strip()))
            if not self.tasks:
                raise QATError("--tasks names no task: give one, such as arc_easy, or drop the flag.")
        for name in "task_limit", "task_chat_template":
            if getattr(self, name) and not self.tasks:
                raise QATError(f"--{name} has no task to apply to: add --tasks.")


class Examiner:
    """Gathers the evidence, with one model loaded at a time. Making one checks the prompts and tasks."""

    def __init__(
        self,
        flags: Evidence,
        reading: Reading,
        tokenizer: PreTrainedTokenizerBase,
        skeletons: Sequence[PreTrainedModel],
    ) -> None:
        """The `tokenizer` is the judged model's, and the `skeletons` are those of both models."""
        self._tokenizer, self._new_tokens = tokenizer, flags.max_new_tokens
        self._asked: dict[str, str] = {}
        if flags.prompts:
            self._prompts = read_prompts(flags.prompts, reading, tokenizer, context_of(*skeletons))
            described = ascii((self._prompts, flags.max_new_tokens))
            self._asked["prompts"] = hashlib.sha256(described.encode()).hexdigest()
        if flags.tasks:
            self._tasks = Tasks(flags.tasks, flags.task_limit, flags.task_chat_template, tokenizer)
            self._asked["tasks"] = self._tasks.digest

    def lacking(self, findings: Findings) -> list[str]:
        """Which of `worst`, `prompts` and `tasks` are still to be done."""
        asked = [part for part, digest in self._asked.items() if findings.asked.get(part) != digest]
        return ["worst"] * bool(findings.unanswered) + asked

    def add(self, part: str, findings: Findings, load_model: Load, load_reference: Load) -> Findings:
        """Returns the findings with one more `part`, which `lacking` has named."""
        if part == "worst":
            worst = self._answer(findings.unanswered, "the worst chats", load_model, load_reference)
            return replace(findings, worst=worst, unanswered=[])
        findings = replace(findings, asked={**findings.asked, part: self._asked[part]})
        if part == "prompts":
            prompts = self._answer(self._prompts, "the prompts", load_model, load_reference)
            return replace(findings, prompts=prompts)
        outcomes = []
        for name, load in ("reference", load_reference), ("model", load_model):
            logger.info("Running the tasks on the %s.", name)
            outcomes.append(_using(load, self._tasks.run, "the tasks"))
        scores = self._tasks.compare(*outcomes)
        earlier = [score for score in findings.tasks if score.task not in {new.task for new in scores}]
        return replace(findings, tasks=earlier + scores)

    def _answer(
        self, questions: list[Question], subject: str, load_model: Load, load_reference: Load
    ) -> list[Answered]:
        prompts = [question.ids for question in questions]
        stops: set[int] = set()  # the reference may not know the token that ends a turn of the template

        def answer(model: PreTrainedModel) -> list[Answer]:
            stops.update(stop_tokens(model, self._tokenizer))
            label = f"Answering {subject}"
            return generate_answers(model, self._tokenizer, prompts, self._new_tokens, stops, label)

        ours, theirs = _using(load_model, answer, subject), _using(load_reference, answer, subject)
        return [
            Answered(each.place, each.prompt, each.expected, reference, model, each.file, each.figures)
            for each, reference, model in zip(questions, theirs, ours, strict=True)
        ]


def _using(load: Load, work: Callable[[PreTrainedModel], Value], subject: str) -> Value:
    try:
        return work(load())
    except QATError:
        raise
    except Exception as error:  # a task brings its own code, and generating takes memory
        raise QATError(f"Running {subject} failed ({type(error).__name__}: {first_line(error)}).") from error
    finally:
        gc.collect()  # a loaded model refers to itself
        release_freed_memory()
