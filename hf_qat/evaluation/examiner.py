"""Puts the user's prompts, the worst chats and the tasks to a model and to its reference."""

import gc
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError, first_line
from hf_qat.evaluation.evidence import Evidence
from hf_qat.evaluation.findings import Answer, Answered, Findings, Question
from hf_qat.evaluation.prompts import read_prompts
from hf_qat.evaluation.samples import context_of, generate_answers, stop_tokens
from hf_qat.evaluation.tasks import Tasks
from hf_qat.kernels.device import release_freed_memory
from hf_qat.log import logger

Load = Callable[[], PreTrainedModel]
Value = TypeVar("Value")


class Examiner:
    """Making one reads and checks the prompts and the tasks. It holds one model at a time."""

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
            self._prompts = read_prompts(flags.prompts, reading, tokenizer, min(map(context_of, skeletons)))
            described = ascii((self._prompts, flags.max_new_tokens))
            self._asked["prompts"] = hashlib.sha256(described.encode()).hexdigest()
        if flags.tasks:
            self._tasks = Tasks(flags, tokenizer)
            self._asked["tasks"] = self._tasks.digest

    def lacking(self, findings: Findings) -> list[str]:
        """Which of `worst`, `prompts` and `tasks` are still to be done."""
        asked = [part for part, digest in self._asked.items() if findings.asked.get(part) != digest]
        return ["worst"] * bool(findings.unanswered) + asked

    def add(self, part: str, findings: Findings, load_model: Load, load_reference: Load) -> Findings:
        """The findings with one of the parts that they lack."""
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
