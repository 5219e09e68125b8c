import json

import pytest

from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import Scores
from hf_qat.reporting.comparison import comparison_table
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import Result
from tests.reporting import runs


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
        "baseline": runs.plain(results=tuned, is_baseline=True, gates=[]),
        "int4": runs.plain(),
        "short": runs.plain(window_length=128, gates=runs.plain().gates[:1]),
    }
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in comparison_table(phases).splitlines()
    ]
    assert rows[0][3] == "Against baseline"
    assert rows[2:] == [
        ["baseline", "400.0 MB", "20.00", "-", "-", "-", "-"],
        ["int4", "100.0 MB", "21.00", "+5.00%", "0.0625", "87.5%", "missed max_size"],
        ["short", "100.0 MB", "21.00", "other text", "0.0625", "87.5%", "met"],
    ]
