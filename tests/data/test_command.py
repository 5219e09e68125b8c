import json
import re
import shutil

import pytest

from hf_qat.cli import main
from tests import tiny
from tests.data.samples import chat, chat_tokenizer, write


@pytest.fixture
def flags(source, tmp_path):
    shutil.copytree(source(), tmp_path / "model")
    chat_tokenizer().save_pretrained(tmp_path / "model")
    return ["--model_name_or_path", str(tmp_path / "model")]


def test_it_shows_what_a_fine_tune_then_trains_on(flags, tmp_path, cache, capsys, caplog):
    rows = [chat(f"Q{number}", "Sure.") for number in range(20)] + [
        chat("Long " * 20, "No"),
        chat("Hi", "x" * 99),
    ]
    path = write(tmp_path / "a.jsonl", [{"messages": row} for row in rows])
    flags += ["--train_file", path, "--objective", "finetune", "--max_length", "64"]
    main(["data", *flags])
    shown = capsys.readouterr().out
    assert "Documents: 21 (all" in shown and "least 26, median 27, 95% 27, most 64" in shown
    assert f"1 dropped because --max_length leaves nothing of the reply, such as {path}, line 21" in shown
    assert f"1 cut at --max_length, such as {path}, line 22" in shown
    assert re.findall(r"\n\n(.*)\n  no loss", shown) == ["Sequence 1", "Sequence 2", "Sequence 3"]
    assert re.search(r"no loss +\d+  '\[user\]Q\d+<end>\[assistant\]'\n  loss +6  'Sure.<end>'", shown)
    assert sum(map(int, re.findall(r"(\d+) (?:with a loss|scored)", shown))) == 20 * 6 + 44

    [entry] = cache.iterdir()
    main(
        ["train", *flags, "--output_dir", str(tmp_path / "out"), "--max_steps", "1", "--max_new_tokens", "2"]
    )
    assert list(cache.glob("data-*")) == [entry]
    assert "leaves nothing of the reply" in caplog.text
    assert json.loads((tmp_path / "out/run.json").read_text())["results"]


def test_it_shows_overlap_with_what_is_scored(flags, tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", [{"text": "The same sentence, again and again."}] * 40)
    other = write(tmp_path / "b.txt", " ".join(tiny.sentences(9)))
    main(["data", *flags, "--train_file", path, "--eval_file", other])
    shown = capsys.readouterr().out
    assert re.findall(r"Overlap: (\S+) .* in (.*) are", shown) == [
        ("100.0%", "the held-out sequences"),
        ("0.0%", "--eval_file"),
    ]


def test_without_data_it_caches_the_models_own_text_for_the_run(flags, tmp_path, capsys, caplog):
    flags += ["--train_tokens", "128", "--max_length", "16"]
    main(["data", *flags])
    assert "Training: 8 sequences of 16" in capsys.readouterr().out
    main(["train", *flags, "--output_dir", str(tmp_path / "out"), "--max_steps", "1"])
    assert "Reusing 1 of 1 batches" in caplog.text
