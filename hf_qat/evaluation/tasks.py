"""Runs lm-evaluation-harness on a model and its reference, and counts the answers that differ.

Two models can have one accuracy and still disagree on many questions. Such flips were proposed as a measure
of compression by Dutta et al. (2024), "Accuracy is Not All You Need".
"""

import copy
import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from hf_qat.errors import QATError, first_line
from hf_qat.evaluation.findings import TaskScore
from hf_qat.kernels.device import in_full_precision
from hf_qat.log import logger, silenced

_SEED = 1234
"""The harness's own, so that few-shot examples are those of its command line."""
_BOOTSTRAP_SAMPLES = 1000


@dataclass(frozen=True)
class Outcome:
    """One model's result on one metric of a task or group."""

    value: float
    stderr: float | None
    questions: int
    marks: dict[tuple[str, int], bool] | None
    """Whether each answer was right, by task and question, if the metric tells."""


Outcomes = dict[tuple[str, str], Outcome]
"""One model's outcomes, by task and metric."""


class Tasks:
    """The tasks to run. Making one loads their data and builds their requests, so faults show at once."""

    def __init__(
        self, names: Sequence[str], limit: int | None, as_chats: bool, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        if find_spec("lm_eval") is None:
            raise QATError("--tasks needs lm-evaluation-harness: run `pip install 'hf-qat[tasks]'`.")
        if as_chats and not tokenizer.chat_template:
            raise QATError("--task_chat_template needs a model that has a chat template: drop the flag.")
        self._limit, self._as_chats, self._tokenizer = limit, as_chats, tokenizer
        logger.info("Loading the tasks.")
        with redirect_stdout(sys.stderr):  # the harness prints its progress
            self._loaded = _load(names)
            digest = hashlib.sha256(repr((as_chats, [*self._loaded["groups"]])).encode())
            for name, task in self._loaded["tasks"].items():
                digest.update(self._described(name, task).encode(errors="replace"))
        self.digest = digest.hexdigest()

    def run(self, model: PreTrainedModel) -> Outcomes:
        from lm_eval import evaluate
        from lm_eval.models.huggingface import HFLM

        with (
            redirect_stdout(sys.stderr),
            silenced(HFLM.__module__),
            in_full_precision(model.device),
        ):
            wrapped = HFLM(
                model,
                backend="causal",
                tokenizer=copy.deepcopy(self._tokenizer),  # it is given a pad token
                batch_size="auto" if model.device.type == "cuda" else 1,
            )
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(_SEED)
            set_seed(_SEED)
            results = evaluate(
                lm=wrapped,
                task_dict=self._loaded,
                limit=self._limit,
                bootstrap_iters=_BOOTSTRAP_SAMPLES,
                apply_chat_template=self._as_chats,
                fewshot_as_multiturn=True,
            )
        return dict(self._outcomes(results))

    def compare(self, reference: Outcomes, model: Outcomes) -> list[TaskScore]:
        scores = []
        for key, before in reference.items():
            after = model[key]
            figures = (before.questions, before.value, before.stderr, after.value, after.stderr)
            score = TaskScore(key[0], key[1], *figures, has_chat_template=self._as_chats)
            if before.marks and after.marks and before.marks.keys() == after.marks.keys():
                pairs = [(mark, after.marks[question]) for question, mark in before.marks.items()]
                lost, won = (pairs.count(pair) / len(pairs) for pair in ((True, False), (False, True)))
                score = replace(score, right_to_wrong=lost, wrong_to_right=won, flipped=lost + won)
            scores.append(score)
        return scores

    def _described(self, name: str, task: Any) -> str:
        """All that a task's scores depend on, but for the model."""
        for mark, trait in ("UNSAFE_CODE", "runs code that the model writes"), ("MULTIMODAL", "is not text"):
            if getattr(task, mark, False):
                raise QATError(f"The task {name} {trait}: drop it from --tasks, and run it with `lm_eval`.")
        with _loading(name):
            task.set_fewshot_seed(_SEED)
            task.build_all_requests(limit=self._limit)
            questions = [(each.args, task.doc_to_target(each.doc)) for each in task.instances]
        return repr((name, questions, task.dump_config()))

    def _outcomes(self, results: Any) -> Iterator[tuple[tuple[str, str], Outcome]]:
        groups, tasks = self._loaded["groups"], self._loaded["tasks"]
        members = {name: [task.task_name for task in group.get_all_tasks()] for name, group in groups.items()}
        for name, leaves in (members | {name: [name] for name in tasks}).items():
            figures = results["results"].get(name, {})
            for key, value in figures.items():
                metric, comma, answer_filter = key.partition(",")
                if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
                    continue
                stderr = figures.get(f"{metric}_stderr,{answer_filter}")
                scored = [leaf for leaf in leaves if key in results["results"][leaf]]
                marks = [_marks(results, leaf, metric, answer_filter) for leaf in scored]
                outcome = Outcome(
                    float(value),
                    float(stderr) if isinstance(stderr, Real) else None,
                    sum(results["results"][leaf]["sample_len"] for leaf in scored),
                    {key: mark for each in marks for key, mark in each.items()} if all(marks) else None,
                )
                yield (name, metric if answer_filter == "none" else f"{metric}, {answer_filter}"), outcome


def _marks(results: Any, task: str, metric: str, answer_filter: str) -> dict[tuple[str, int], bool]:
    """Whether each answer was right. Empty unless the metric is an accuracy: a mean of 0s and 1s."""
    samples = [each for each in results["samples"][task] if each["filter"] == answer_filter]
    values = {(task, each["doc_id"]): each[metric] for each in samples if metric in each}
    is_accuracy = (
        results["higher_is_better"][task].get(metric) is not False
        and all(not isinstance(value, Sequence | dict) and value in (0, 1) for value in values.values())
        and math.isclose(fmean(values.values()), results["results"][task][f"{metric},{answer_filter}"])
    )
    return {question: bool(value) for question, value in values.items()} if is_accuracy else {}


def _load(words: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Loads the tasks and groups. One that is asked for twice, as in a group and alone, is run once."""
    from lm_eval.tasks import TaskManager

    local: dict[str, list[str]] = {}
    folders, needed = [], [word for word in words if not _is_path(word)]
    for word in filter(_is_path, words):
        tasks, groups = _definitions(path := Path(word).expanduser())
        if path.is_file() and not groups:  # loaded by its path, so that its folder is not searched
            local[word] = [str(path)]
        else:
            local[word] = [*groups, *tasks]
            folders.append(path if path.is_dir() else path.parent)
            needed += [member for members in groups.values() for member in members]
    # The harness takes many seconds to list its own tasks, which local ones seldom need.
    manager = TaskManager(include_path=folders, include_defaults=False)
    if any(name not in manager.all_tasks for name in needed):
        manager = TaskManager(include_path=folders)

    loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
    for word in words:
        names = local.get(word) or manager.match_tasks([word])
        if not names:
            close = get_close_matches(word, manager.all_tasks, n=1)
            hint = f"use {close[0]} if you meant that, or " if close else ""
            raise QATError(f"--tasks {word} is no task: {hint}see `lm_eval ls tasks`.")
        for name in names:
            if name not in loaded["tasks"] and name not in loaded["groups"]:
                with _loading(name):
                    found = manager.load([name])
                if Path(name).is_file() and not found["tasks"].keys().isdisjoint(loaded["tasks"]):
                    raise QATError(f"--tasks {name} has the name of another task: change its key `task`.")
                for kind, known in loaded.items():
                    known.update(found[kind])
    return loaded


def _is_path(word: str) -> bool:
    """Whether a word names local definitions, and not just a folder that shares a task's name."""
    path = Path(word).expanduser()
    return path.suffix in (".yaml", ".yml") or len(path.parts) > 1 or any(path.rglob("*.yaml"))


def _definitions(path: Path) -> tuple[list[str], dict[str, list[Any]]]:
    """The names of the tasks that a local file or folder defines, and its groups with their members."""
    if not path.exists():
        raise QATError(f"--tasks {path} does not exist: check the path.")
    tasks, groups = [], {}
    for file in sorted(path.rglob("*.yaml")) if path.is_dir() else [path]:
        with _loading(str(file)):  # this loader leaves the harness's own tags unread
            match yaml.load(file.read_bytes(), yaml.BaseLoader):
                case {"group": name, "task": list(members)}:
                    groups[name] = members
                case {"task": name}:
                    tasks.append(name)
    if not (tasks or groups):
        raise QATError(f"--tasks {path} defines no task: give a .yaml file with the key `task`.")
    return tasks, groups


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a task brings its own code and templates
        raise QATError(
            f"The task {name} cannot be loaded ({type(error).__name__}: {first_line(error)}): check its "
            "definition and that its data can be reached, or drop it from --tasks."
        ) from error
