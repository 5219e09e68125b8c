import math
import statistics
import sys

import pytest
import torch
import yaml

from hf_qat import load_packed
from hf_qat.errors import QATError
from hf_qat.evaluation.evidence import Evidence
from hf_qat.evaluation.tasks import Tasks
from tests import tiny
from tests.evaluation.local_tasks import CHOICES, QUESTIONS, write_task

TOKENIZER = tiny.chat_tokenizer("{{ messages[0].content }} A:")


def load(**flags):
    flags = Evidence(**flags)
    return Tasks(flags.tasks, flags.task_limit, flags.task_chat_template, TOKENIZER)


def next_logits(model, text):
    return tiny.logits(model, torch.tensor([TOKENIZER.encode(text)]))[0, -1]


def picks_right(model, questions, frame="{}"):
    choices = TOKENIZER.convert_tokens_to_ids(CHOICES)
    picks = [int(next_logits(model, frame.format(each["text"]))[choices].argmax()) for each in questions]
    return [pick == each["label"] for pick, each in zip(picks, questions, strict=True)]


def flips(before, after):
    pairs = list(zip(before, after, strict=True))
    return pairs.count((True, False)) / len(pairs), pairs.count((False, True)) / len(pairs)


def compared(reference, model, **flags):
    tasks = load(**flags)
    return {score.task: score for score in tasks.compare(tasks.run(reference), tasks.run(model))}


def test_each_kind_of_task_gives_the_figures_of_a_plain_loop(prepare, tmp_path):
    prepare(bits=2, embedding_bits=4).save_pretrained(tmp_path / "model")
    models = reference, model = tiny.build("llama"), load_packed(tmp_path / "model", dtype=torch.float32)
    marks = [picks_right(each, QUESTIONS) for each in models]
    written = [[TOKENIZER.decode(next_logits(m, q["text"]).argmax()) for q in QUESTIONS] for m in models]
    folder = tmp_path / "tasks"
    write_task(folder)
    write_task(folder, task="pick_again")
    write_task(folder, "read")
    write_task(folder, "write", [q | {"written": w} for q, w in zip(QUESTIONS, written[0], strict=True)])
    group = {"group": "both", "task": ["pick", "pick_again"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))

    scores = compared(reference, model, tasks=[str(folder)])

    assert list(scores) == ["both", "pick", "pick_again", "read", "write"]
    pick, both, read, write = (scores[name] for name in ("pick", "both", "read", "write"))
    assert min(flips(*marks)) > 0
    for score in pick, both:
        assert (score.reference, score.model) == pytest.approx(tuple(map(statistics.fmean, marks)))
        assert (score.right_to_wrong, score.wrong_to_right) == pytest.approx(flips(*marks))
        assert score.flipped == pytest.approx(sum(flips(*marks)))
    assert pick.model_stderr == pytest.approx(statistics.stdev(map(float, marks[1])) / math.sqrt(24))
    assert (pick.questions, both.questions) == (24, 48)

    kept = statistics.fmean(map(str.__eq__, *written))
    assert (write.reference, write.model, write.right_to_wrong) == pytest.approx((1, kept, 1 - kept))
    rows = [torch.tensor([0, *TOKENIZER.encode(each["text"])]) for each in QUESTIONS]
    losses = [
        torch.nn.functional.cross_entropy(tiny.logits(model, row[None])[0, :-1], row[1:], reduction="sum")
        for row in rows
    ]
    bits = float(sum(losses)) / math.log(2) / sum(len(row) - 1 for row in rows)
    assert read.model == pytest.approx(bits, rel=1e-4) and read.flipped is None


def test_the_limit_and_the_chat_template_are_applied(tmp_path):
    models = tiny.build("llama"), tiny.build("llama", seed=1)
    marks = [picks_right(each, QUESTIONS[:12], "{} A:") for each in models]
    assert flips(*marks) != flips(*(picks_right(each, QUESTIONS[:12]) for each in models))
    (score,) = compared(
        *models, tasks=[write_task(tmp_path)], task_limit=12, task_chat_template=True
    ).values()
    assert (score.questions, score.right_to_wrong, score.wrong_to_right) == (12, *flips(*marks))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dataset_kwargs": {"data_files": {"test": "absent.jsonl"}}}, "cannot be loaded.*absent.jsonl"),
        ({"doc_to_text": "{{ question }}"}, "cannot be loaded.*question"),
        ({"unsafe_code": True}, "runs code that the model writes"),
    ],
)
def test_a_task_that_cannot_run_is_refused_without_a_model(tmp_path, changes, words):
    with pytest.raises(QATError, match=words):
        load(tasks=[write_task(tmp_path, **changes)])


def test_the_harness_s_own_tasks_are_found_by_name(tmp_path, monkeypatch):
    """A folder stands in for its catalogue, which takes many seconds to list."""
    from lm_eval.tasks import TaskManager

    def small_manager(include_path, include_defaults=True):
        return TaskManager(include_path=[tmp_path] * include_defaults + include_path, include_defaults=False)

    monkeypatch.setattr("lm_eval.tasks.TaskManager", small_manager)
    write_task(tmp_path), write_task(tmp_path, "read")
    tasks = load(tasks=["pick,re*"], task_limit=2)
    assert list(tasks.run(tiny.build("llama"))) == [("pick", "acc"), ("read", "bits_per_byte")]
    with pytest.raises(QATError, match="--tasks pik is no task: use pick"):
        load(tasks=["read", "pik"])
    with pytest.raises(QATError, match="name of another task"):
        load(tasks=["pick", write_task(tmp_path / "mine")])


@pytest.mark.parametrize(
    "flags",
    [{"tasks": [","]}, {"task_limit": 5}, {"tasks": ["piqa"], "task_limit": 0}, {"max_new_tokens": 0}],
)
def test_flags_that_cannot_work_are_refused(flags):
    with pytest.raises(QATError, match=f"--{list(flags)[-1]} "):
        Evidence(**flags)


def test_without_the_harness_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(QATError, match=r"hf-qat\[tasks\]"):
        load(tasks=["piqa"])
