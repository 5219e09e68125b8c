import json
import shlex

import pytest
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig
from hf_qat.cli import main
from hf_qat.commands import Parser
from hf_qat.commands.scoring import ScoringFlags
from hf_qat.evaluation.evidence import Evidence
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


def test_a_named_grids_sensitive_layers_are_offered_the_integer_grid(source, tmp_path, capsys):
    down = [f"model.layers.{block}.mlp.down_proj" for block in range(2)]
    others = ["self_attn", "gate_proj", "up_proj"]
    config = QATConfig(overrides={name: {"grid": "nvfp4"} for name in down}, modules_to_not_convert=others)
    AutoModelForCausalLM.from_pretrained(source(), quantization_config=config).save_pretrained(tmp_path / "m")
    (text := tmp_path / "text.txt").write_text(" ".join(tiny.sentences(8)))
    main(["inspect", str(tmp_path / "m"), "--reference", str(source()), "--text", str(text), "--windows=2"])
    flag, overrides = shlex.split(capsys.readouterr().out.splitlines()[-1])
    wider = config.replace(overrides=json.loads(overrides))
    again = AutoModelForCausalLM.from_pretrained(source(), quantization_config=wider)
    assert flag == "--overrides" and 8 in {again.get_submodule(name).grid.bits for name in down}


@pytest.mark.parametrize("flag", ["tasks", "ignore_columns", "text"])
def test_a_scoring_flag_that_is_given_twice_adds_up(flag):
    arguments = Parser(ScoringFlags, Evidence).parse_args([f"--{flag}", "a", f"--{flag}", "b"])
    assert getattr(arguments, flag) == ["a", "b"]
