import json
import shutil

import pytest
import torch

from hf_qat import QATConfig
from hf_qat.cli import main
from tests import tiny
from tests.targets import models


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


def test_a_gguf_file_scores_as_the_model_that_it_came_from(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = models.tokenizer("llama3")
    tiny.build("llama", vocab_size=len(tokenizer)).save_pretrained("float")
    tokenizer.save_pretrained("float")
    config = QATConfig(target="gguf")
    tiny.auto_class("llama").from_pretrained("float", quantization_config=config).save_pretrained("out")
    (tmp_path / "a.txt").write_text(" ".join(tiny.sentences(20)))
    main(["export", "out", "--target", "gguf", "--output", "model.gguf"])
    capsys.readouterr()
    main(["eval", "model.gguf", "--reference", "out", "--text", "a.txt", "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert abs(figures["kl"]) < 1e-5 and figures["weight_bytes"] == (tmp_path / "model.gguf").stat().st_size


def test_a_long_text_is_never_tokenized_whole(against, source, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("Some words here.\n\n" * 20_000)
    kind, sizes = type(tiny.tokenizer()), []
    encode = kind.__call__

    def measuring(self, text, **options):
        sizes.append(sum(map(len, text)))
        return encode(self, text, **options)

    monkeypatch.setattr(kind, "__call__", measuring)
    main(["eval", source("gpt2"), *against])
    assert max(sizes) < 100_000 < sum(sizes)


def test_windows_are_scored_after_a_bos(source, tmp_path, capsys):
    folder, tokenizer = shutil.copytree(source(), tmp_path / "model"), tiny.bos_tokenizer()
    tokenizer.save_pretrained(folder)
    (tmp_path / "a.txt").write_text(text := "abcdefg" * 9)
    flags = ["--text", str(tmp_path / "a.txt"), "--max_length", "16", "--windows", "4", "--json"]
    main(["eval", str(folder), "--reference", str(folder), *flags])
    rows = tokenizer([text[start : start + 15] for start in range(0, 64, 16)], return_tensors="pt").input_ids
    expected = tiny.build("llama")(rows, labels=rows).loss.exp().item()
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(expected, 1e-4)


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
