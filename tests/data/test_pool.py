import re

import pytest

from hf_qat.data.preview import overlap
from hf_qat.data.tokenizing import Tokenized
from hf_qat.errors import QATError
from tests import tiny
from tests.data.samples import prepared, write

DOCUMENTS = [f"<{index}> a " * 8 for index in range(60)]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a [1].txt", "\n\n".join(DOCUMENTS)), ("a.jsonl", [{"id": 1, "body": text} for text in DOCUMENTS])],
    ids=["txt", "jsonl"],
)
def test_whole_documents_are_held_out(name, content, tmp_path):
    rows = prepared(write(tmp_path / name, content), rows=40)
    training, held_out = (
        set(re.findall(r"<\d+>", tiny.tokenizer().decode(part.tokens)))
        for part in rows.sequences.split_at(40)
    )
    assert rows.training.sequences == 40
    assert training and held_out and not training & held_out


def test_too_little_data_is_refused_and_leaves_nothing(tmp_path, cache):
    with pytest.raises(QATError, match="one training sequence and one held-out sequence"):
        prepared(write(tmp_path / "one.jsonl", [{"text": "long " * 100}]))
    assert not list(cache.iterdir())


def test_a_small_budget_tokenizes_little_and_draws_from_everywhere(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", [{"text": text} for text in tiny.sentences(20_000)])
    tokenizer, characters = tiny.tokenizer(), []
    encode = type(tokenizer).__call__

    def counting(self, text, **options):
        characters.append(len("".join(text)))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    rows = prepared(path, rows=40, tokenizer=tokenizer)
    assert 40 * 32 < sum(characters) < 3 * len(rows.sequences.tokens)
    days = map(int, re.findall(r"day (\d+)\.", tokenizer.decode(rows.sequences.tokens)))
    assert {day // 5000 for day in days} == {0, 1, 2, 3}


def test_token_ids_are_used_as_they_are(tmp_path):
    rows = tiny.tokens(10, 8).tolist()
    made = prepared(write(tmp_path / "a.jsonl", [{"input_ids": row} for row in rows]), 8)
    assert sorted(made.sequences.tokens.view(-1, 8).tolist()) == sorted(rows)
    with pytest.raises(QATError, match=r"b\.jsonl, line 1 has ids that the model's tokenizer lacks"):
        prepared(write(tmp_path / "b.jsonl", [{"input_ids": [1, tiny.VOCABULARY]}]), 8)


def test_overlap_is_the_fraction_of_repeated_runs():
    training, other = tiny.tokens(4, 32, seed=1).numpy(), tiny.tokens(3, 32, seed=2).numpy()
    scored = [Tokenized(row, None, "") for row in [*other, training[0], other[0, :5]]]
    assert overlap(training.flatten(), scored[:3]) == 0
    assert overlap(training.flatten(), scored) == 0.25
