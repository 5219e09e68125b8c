import json
import math

import numpy as np
import pytest

from hf_qat.commands.compare import Compared, describe_comparison
from hf_qat.errors import QATError
from hf_qat.evaluation.scores import Scores
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import SHIPPED, TWIN, Result
from hf_qat.reporting.verdict import verdict
from tests.reporting import runs


def compared(models):
    table = next(describe_comparison({name: Compared.of(run) for name, run in models.items()}))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]


def test_a_run_comes_back_from_json():
    record = json.loads(json.dumps({"command": {}, **runs.plain().to_dict()}))
    assert Run.from_dict(record) == runs.plain()
    del record["kept"]
    with pytest.raises(QATError, match="incomplete"):
        Run.from_dict(record)


def test_phases_are_set_against_the_first_only_on_the_same_text():
    tuned = [
        Result("float", 400_000_000, Scores(0, 30, 1)),
        Result("trained", 400_000_000, Scores(0.4, 20, 0.7)),
    ]
    phases = {
        "baseline": runs.plain(results=tuned, objective="finetune", is_baseline=True, gates=[]),
        "int4": runs.plain(),
        "short": runs.plain(window_length=128, gates=runs.plain().gates[:1]),
    }
    rows = compared(phases)
    assert rows[0][3] == "Against baseline"
    assert rows[2:] == [
        ["baseline", "400.0 MB", "20.00", "-", "-", "-", "-"],
        ["int4", "100.0 MB", "21.00", "+5.00%", "0.0625", "87.5%", "missed max_size"],
        ["short", "100.0 MB", "21.00", "other tokens", "0.0625", "87.5%", "met"],
    ]


def test_records_without_digests_are_compared_only_with_each_other():
    record = runs.plain().to_dict()
    for key in "measure", "digest", "other_files", "findings", "ran_away_at", "hardware":
        del record[key]
    for result in record["results"]:
        result["scores"] = Scores(**result["scores"]).means()
    old = Run.from_dict(record)
    assert old.tables[0].measure == "windows of 512 tokens"
    assert [row[3] for row in compared({"a": old, "b": old, "c": runs.plain()})[2:]] == [
        "-",
        "+0.00%",
        "unknown",
    ]


def result(stage, losses, size=100):
    tokens = np.full(len(losses), 10)
    return Result(stage, size, Scores.from_sums(tokens, tokens, tokens * np.array(losses), tokens, tokens))


HARD, TUNED = np.array([1.0, 2, 3, 4]), np.array([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("results", "changes", "words"),
    [
        # The chats differ far more than the models do, so only paired differences show the change.
        ([result("trained", HARD + 0.01)], {}, "worse (+1.01% ± 0.00%), with weights 4.0 times smaller."),
        (
            [result("trained", HARD + np.array([0.3, -0.2, 0.1, -0.1]))],
            {},
            "no clear change (+2.53% ± 11.37%)",
        ),
        ([result("trained", HARD * math.nan)], {}, "is not finite, against 12.18 for the float model, with"),
        (
            [result(SHIPPED, HARD + 0.1, 130), result("trained", HARD + 0.2)],
            {},
            "for the model as shipped: worse (+10.52% ± 0.00%), with weights 1.3 times smaller.",
        ),
        (
            [result("trained", TUNED + 0.02), result(TWIN, TUNED, 400)],
            {"objective": "finetune"},
            "The same fine-tune in float reaches 1.284, so the grid costs 2.02% ± 0.00% in perplexity.",
        ),
        (
            [result("calibrated", HARD)],
            {"objective": "finetune", "kept": "calibrated", "ran_away_at": 3},
            "The fine-tune learned nothing: the loss ran away at step 3",
        ),
    ],
)
def test_the_verdict_is_true(results, changes, words):
    run = runs.plain([result("float", HARD, 400), *results], **changes)
    assert words in verdict(run, run.tables[0])
