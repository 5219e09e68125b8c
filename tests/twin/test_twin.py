"""A script does with our model what it does with a float one, or is refused by name."""

from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers import set_seed

from hf_qat.calibration import gptq
from hf_qat.errors import QATError
from tests.twin.table import ROWS, Side, assert_alike

for _file in sorted(Path(__file__).parent.glob("rows_*.py")):
    import_module(f"tests.twin.{_file.stem}")


@pytest.fixture(autouse=True)
def one_band(monkeypatch):
    """GPTQ takes as long for each band of a tiny layer's outputs as for all, and no row is about bands."""
    monkeypatch.setattr(gptq, "_BANDS", 1)


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    @cache
    def shared(write, *arguments):
        with torch.random.fork_rng():  # or the first row to ask would go on with other random numbers
            set_seed(0)
            write(folder := tmp_path_factory.mktemp("shared"), *arguments)
        return folder

    @cache
    def observed(name, mode):
        set_seed(0)
        return ROWS[name].script(Side(mode, tmp_path_factory.mktemp("side"), source, shared))

    return observed


def cases():
    """A quick run has each row in its first mode, and each other mode for a third of the rows."""
    for number, (name, row) in enumerate(ROWS.items()):
        for place, mode in enumerate(row.modes):
            yield pytest.param(name, mode, marks=[] if place in (0, number % 3) else pytest.mark.slow)


@pytest.mark.parametrize(("name", "mode"), list(cases()))
def test_ours_does_what_the_float_twin_does(run, name, mode):
    row, expected = ROWS[name], run(name, None)
    if mode in row.refused:
        with pytest.raises(QATError, match=row.refused[mode]) as refusal:
            run(name, mode)
        assert "\n" not in str(refusal.value)
    else:
        assert expected is not None, "the row observes nothing"
        assert_alike(run(name, mode), expected, row.tolerance)
