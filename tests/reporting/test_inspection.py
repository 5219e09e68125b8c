import pytest
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig
from hf_qat.cli import main
from tests import tiny


@pytest.mark.parametrize("grid", ["iq4_nl", "nvfp4"])
def test_a_model_in_a_named_grid_is_described_by_that_grid(grid, source, tmp_path, capsys):
    model = AutoModelForCausalLM.from_pretrained(source(), quantization_config=QATConfig(grid=grid))
    model.save_pretrained(folder := str(tmp_path / "model"))
    (tmp_path / "text.txt").write_text(" ".join(tiny.sentences(8)))
    ranking = ["--reference", str(source()), "--text", str(tmp_path / "text.txt"), "--windows", "2"]
    for command in ["inspect", folder], ["compare", folder], ["inspect", folder, *ranking]:
        main(command)
        printed = capsys.readouterr().out
        assert grid.upper() in printed and "INT4" not in printed, printed
