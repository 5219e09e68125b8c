import json
import shutil

import pytest
import torch

from hf_qat.cli import main
from tests import tiny


@pytest.fixture
def against(source, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefgh" * 12)
    return ["--reference", source("gpt2"), "--text", str(tmp_path / "text.txt"), "--max_length", "32"]


def test_a_float_model_in_bin_files_is_scored_on_the_whole_text(against, source, tmp_path, capsys):
    model, folder = tiny.build("gpt2", seed=1), tmp_path / "model"
    shutil.copytree(source("gpt2"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    main(["eval", str(folder), *against, "--stride", "32", "--json"])
    figures = json.loads(capsys.readouterr().out)
    rows = tiny.tokenizer()("abcdefgh" * 12, return_tensors="pt").input_ids.view(3, 32)
    assert figures["perplexity"] == pytest.approx(model(rows, labels=rows).loss.exp().item(), 1e-4)
    assert figures["kl"] == pytest.approx(tiny.kl(tiny.build("gpt2"), model, rows[:, :-1]), 1e-4)
    assert figures["weight_bytes"] == 4 * model.num_parameters()

    main(["inspect", str(folder), *against])
    assert "Format: float" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stride 0", "use 1 to 32"),
        ("--stride 33", "use 1 to 32"),
        ("--stride 8 --windows 2", "keep one"),
        ("--windows 1000000000000", "--windows 1000000000000 cannot fit"),
    ],
)
def test_windows_that_cannot_work_are_refused(flags, message, against, source, capsys):
    with pytest.raises(SystemExit):
        main(["eval", source("gpt2"), *against, *flags.split()])
    assert message in capsys.readouterr().err
