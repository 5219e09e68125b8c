import json
import tempfile

import pytest
import torch

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.stages import SIDE_BY_SIDE_SECONDS, STAGES, Stage


def test_a_failure_a_crash_and_a_hang_hide_nothing_else(tmp_path, monkeypatch, pytestconfig, capsys):
    stages = {
        "hanging": Stage("tests.gpu_check.faulty:hanging", seconds=1),
        "crashing": Stage("tests.gpu_check.faulty:crashing"),
        "sound": Stage("tests.gpu_check.faulty:sound", is_timed=True),
    }
    monkeypatch.setattr(command, "STAGES", stages)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(pytestconfig.rootpath)
    with pytest.raises(SystemExit) as ended:
        command.main(["--device=cpu", f"--output={tmp_path / 'out'}"])
    assert ended.value.code == 1 and list(tmp_path.iterdir()) == [tmp_path / "out"]

    record = json.loads((tmp_path / "out/results.json").read_text())
    statuses = {name: [row["status"] for row in each["rows"]] for name, each in record["stages"].items()}
    assert statuses == {
        "hanging": ["FAILED"],
        "crashing": [*["FAILED"] * 4, "passed", "FAILED", "NOT RUN"],
        "sound": ["measured"],
    }
    assert sorted(record["failed"]) == ["crashing", "hanging"]
    for table in capsys.readouterr().out, (tmp_path / "out/results.md").read_text():
        assert "| sound | time | seconds | 3 |  | measured |" in table and "limit of 1 s" in table
    assert "ZeroDivisionError" in (tmp_path / "out/log.txt").read_text()


def test_without_a_gpu_it_says_so_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"^error: torch sees no CUDA GPU.*$"):
        command.main([f"--output={tmp_path / 'out'}"])
    assert not list(tmp_path.iterdir())


def test_the_time_limits_add_up_to_under_eight_minutes():
    stages = [stage for stage in STAGES.values() if stage.is_default]
    assert all(stage.seconds <= SIDE_BY_SIDE_SECONDS for stage in stages)
    assert SIDE_BY_SIDE_SECONDS + sum(stage.seconds for stage in stages if stage.is_timed) < 465
