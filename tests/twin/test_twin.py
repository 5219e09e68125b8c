"""A script does with our model what it does with a float one, or is refused by name."""

from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
from transformers import set_seed

from hf_qat.errors import QATError
from tests.twin.table import ROWS, Side, assert_alike

for _file in sorted(Path(__file__).parent.glob("rows_*.py")):
    import_module(f"tests.twin.{_file.stem}")


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    @cache
    def observed(name, mode):
        set_seed(0)
        return ROWS[name].script(Side(mode, tmp_path_factory.mktemp("side"), source))

    return observed


@pytest.mark.parametrize(("name", "mode"), [(name, mode) for name in ROWS for mode in ROWS[name].modes])
def test_ours_does_what_the_float_twin_does(run, name, mode):
    row, expected = ROWS[name], run(name, None)
    if mode in row.refused:
        with pytest.raises(QATError, match=row.refused[mode]) as refusal:
            run(name, mode)
        assert "\n" not in str(refusal.value)
    else:
        assert expected is not None, "the row observes nothing"
        assert_alike(run(name, mode), expected, row.tolerance)
