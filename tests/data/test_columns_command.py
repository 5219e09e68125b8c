"""What `hf-qat data` shows of a fine-tune's columns."""

import shutil

import pytest

from hf_qat.cli import main
from tests.data.samples import chat_tokenizer, write

PAIR = {"instruction": "Hi", "output": "Yo"}


@pytest.fixture
def shown(source, tmp_path, capsys):
    shutil.copytree(source(), tmp_path / "model")
    chat_tokenizer().save_pretrained(tmp_path / "model")

    def shown(rows, *flags):
        files = [
            "--model_name_or_path",
            str(tmp_path / "model"),
            "--train_file",
            write(tmp_path / "a.jsonl", rows),
        ]
        main(["data", *files, "--objective", "finetune", *flags])
        return capsys.readouterr().out

    return shown


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"question": "Half of 9?", "answer": 4.5}] * 20, "'4.5<end>'"),
        ([{"prompt": "Hi", "response": "Yo", "context": "Rain"}] * 20, r"[user]Rain\n\nHi<end>"),
        ([PAIR | {"system": "Hush"}] * 20, "[system]Hush<end>"),
        ([PAIR | {"history": [["A", "B"]]}] * 20, "'B<end>'"),
        ([PAIR] * 64 + [PAIR | {"input": "Rain"}] * 200, r"[user]Hi\n\nRain<end>"),
        (
            [PAIR | {"id": n, "input": n} for n in range(20)],
            "a.jsonl, line 1\nDropped or cut: nothing",
        ),
    ],
    ids=["numeric answer", "context", "system", "history", "late input", "id"],
)
def test_a_column_is_used_or_listed(rows, expected, shown):
    assert expected in shown(rows)


def test_a_column_of_text_that_would_be_lost_stops_it(shown, capsys):
    with pytest.raises(SystemExit):
        shown([PAIR] * 70 + [PAIR | {"notes": "Said with a smile."}])
    assert "a.jsonl, line 71 has the column 'notes'" in capsys.readouterr().err


def test_the_flag_in_a_refusal_keeps_the_names_already_given(shown, capsys):
    rows = [PAIR | {"notes": "Said with a smile.", "reasoning": "Greet back."}] * 20
    with pytest.raises(SystemExit):
        shown(rows, "--ignore_columns", "notes")
    assert "--ignore_columns notes reasoning to do without" in capsys.readouterr().err
    assert "'Yo<end>'" in shown(rows, "--ignore_columns", "notes", "reasoning")
