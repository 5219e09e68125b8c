import json
import re

import pytest

from hf_qat.data.documents import read_dataset, read_file
from hf_qat.data.rows import scoring_windows, split_into_rows
from hf_qat.errors import QATError
from tests import tiny

DOCUMENTS = [f"<{index}> " * 12 for index in range(60)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("kind", ["txt", "jsonl", "dataset"])
def test_whole_documents_are_held_out(kind, tmp_path):
    if kind == "txt":
        (tmp_path / "a [1].txt").write_text("\n\n".join(DOCUMENTS))
        documents = read_file(str(tmp_path / "a [1].txt"), None, 32)
    else:
        path = write_jsonl(tmp_path / "train.jsonl", [{"id": 1, "body": text} for text in DOCUMENTS])
        documents = (
            read_file(path, None, 32) if kind == "jsonl" else read_dataset(str(tmp_path), None, "train", None)
        )
    tokenizer = tiny.tokenizer()
    parts = split_into_rows(documents, tokenizer, 32, 40, seed=0)
    training, held_out = (set(re.findall(r"<\d+>", tokenizer.decode(rows.flatten()))) for rows in parts)
    assert parts[0].shape == (40, 32)
    assert training and held_out and not training & held_out


def test_too_little_data_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "one.jsonl", [{"text": "long " * 100}])
    with pytest.raises(QATError, match="one training row and one held-out row"):
        split_into_rows(read_file(path, None, 32), tiny.tokenizer(), 32, None, seed=0)


def test_an_unclear_text_column_is_asked_for(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "a", "answer": "b"}])
    with pytest.raises(QATError, match=r"--text_column with one of \['question', 'answer'\]"):
        read_file(path, None, 32)
    assert read_file(path, "answer", 32)[0] == "b"


def test_windows_span_the_whole_text(tmp_path):
    text = "\n\n".join(tiny.sentences(50))
    (tmp_path / "a.txt").write_text(text)
    tokenizer = tiny.tokenizer()
    windows = scoring_windows(read_file(str(tmp_path / "a.txt"), None, 100), tokenizer, 20, 3)
    middle = (len(text) - 20) // 2
    assert tokenizer.batch_decode(windows) == [text[:20], text[middle : middle + 20], text[-20:]]


def test_token_ids_are_used_as_they_are(tmp_path):
    rows = tiny.tokens(10, 8).tolist()
    documents = read_file(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": row} for row in rows]), None, 32)
    training, held_out = split_into_rows(documents, tiny.tokenizer(), 8, None, seed=0)
    assert sorted(training.tolist() + held_out.tolist()) == sorted(rows)
    foreign = read_file(write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [1, tiny.VOCABULARY]}]), None, 32)
    with pytest.raises(QATError, match="Row 1 of"):
        split_into_rows(foreign, tiny.tokenizer(), 8, None, seed=0)
