"""Seeded properties: what was written is read back, and damage gives a result or a one-line error."""

import csv
import json
import random
from functools import cache

import pytest
import yaml

from hf_qat.calibration.mixed_precision import parse_size
from hf_qat.data.documents import read_file
from hf_qat.data.readers import encoding
from hf_qat.data.readers.passages import passages
from hf_qat.data.tally import Tally
from hf_qat.data.tokenizing import DocumentTokenizer
from hf_qat.errors import QATError
from hf_qat.recipe import parse_settings
from hf_qat.recipe import settings as parsing
from tests.data.samples import chat, chat_tokenizer, jsonl, texts, write

SEEDS = range(200)
PIECES = [*"ab Z09,;|\t\"'\\/[]{}:#-é한\U0001f600\n", "word", "text", "NA", "null", "1e-5", "\n\n"]
DAMAGE = [bytes([byte]) for byte in b"\0\n\r\t\"'\\,;:[]{}&*!|>%-# 09e\xff\xc3"] + [
    b"null",
    b"[]",
    b"{}",
    b"<<: ",
]


@pytest.fixture(autouse=True)
def one_parser(monkeypatch):
    """Making it takes most of a call's time."""
    monkeypatch.setattr(parsing, "_make_parser", cache(parsing._make_parser))


def words(chance, pieces=PIECES):
    return "x" + "".join(chance.choices(pieces, k=chance.randrange(30)))


def damaged(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(content) + 1)
        content[start : start + chance.choice([0, 0, 1, 1, 5, 40])] = chance.choice([b"", *DAMAGE])
    return bytes(content)


def assert_read_or_refused(read, inputs):
    refused = 0
    for each in inputs:
        try:
            read(each)
        except QATError as error:
            assert len(str(error).splitlines()) == 1, each
            refused += 1
    assert 0 < refused < len(inputs)


def random_settings(chance):
    choices = {
        "learning_rate": chance.uniform(1, 10) * 10 ** -chance.randrange(9),
        "train_tokens": chance.randrange(1, 10**12),
        "bits": chance.choice([2, 3, 4, 8]),
        "group_size": chance.choice([-1, 32, "auto"]),
        "symmetric": chance.random() < 0.5,
        "run_name": words(chance),
        "train_file": [words(chance, [*"ab /\\é한.", "C:", "new"]) for _ in range(chance.randint(1, 2))],
        "modules_to_not_convert": [words(chance) for _ in range(chance.randint(1, 3))],
        "overrides": {words(chance): {"bits": 8, "symmetric": False}},
    }
    chosen = chance.sample(sorted(choices), chance.randrange(len(choices) + 1))
    return {"model_name_or_path": "m", "output_dir": "o", **{name: choices[name] for name in chosen}}


def as_yaml(settings, chance):
    style = {"default_flow_style": chance.choice([None, False, True]), "allow_unicode": chance.random() < 0.5}
    return (
        yaml.safe_dump(settings, **style)
        if chance.random() < 0.8
        else json.dumps(settings, ensure_ascii=False)
    )


def test_any_config_is_read_back(tmp_path):
    for seed in SEEDS:
        chance = random.Random(seed)
        settings = random_settings(chance)
        content = as_yaml(settings, chance).encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert parse_settings(["--config", write(tmp_path / "a.yaml", content)]).given == settings, seed


def test_a_damaged_config_is_read_or_refused(tmp_path):
    chances = map(random.Random, range(3 * len(SEEDS)))
    contents = [damaged(as_yaml(random_settings(chance), chance).encode(), chance) for chance in chances]
    assert_read_or_refused(
        lambda each: parse_settings(["--config", write(tmp_path / "a.yaml", each)]), contents
    )


def test_any_size_is_read_exactly():
    units = {"": 1, "B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    for chance in map(random.Random, SEEDS):
        unit, thousandths = chance.choice(list(units)), chance.randrange(1, 10**9)
        spelled = chance.choice([str, str.lower, str.upper])(unit)
        text = f"{thousandths // 1000}.{thousandths % 1000:03}{chance.choice(['', ' '])}{spelled}"
        assert parse_size(text) == thousandths * units[unit] // 1000, text


def test_a_damaged_size_is_read_or_refused():
    sizes = [damaged(b"650.5 MiB", chance).decode("latin-1") for chance in map(random.Random, SEEDS)]
    # A flag's value reaches the message as it is, line breaks and all.
    assert_read_or_refused(parse_size, [" ".join(size.split()) for size in sizes])


@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_any_rows_are_read_back(kind, tmp_path, monkeypatch):
    path = tmp_path / f"a.{kind}"
    for seed in SEEDS:
        chance = random.Random(seed)
        monkeypatch.setattr(encoding, "_CHUNK_BYTES", chance.choice([16, 61, 4096]))
        names = chance.sample(["text", "id", "note"], 3)
        rows = [{name: words(chance) for name in names} for _ in range(chance.randint(1, 6))]
        codec, newline = chance.choice(["utf-8", "utf-8-sig", "utf-16"]), chance.choice(["\n", "\r\n"])
        with path.open("w", encoding=codec, newline=newline) as file:
            if kind == "csv":
                writer = csv.DictWriter(file, names, delimiter=chance.choice(",;\t|"), lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
            else:
                file.write(
                    jsonl(rows) if kind == "jsonl" else json.dumps(rows, indent=chance.choice([None, 2]))
                )
        assert texts(path) == [row["text"] for row in rows], seed


CALLS = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"city": 1}'}}]}]
FILES = {
    "text.txt": "Déjà vu.\n\nAgain.\n",
    "table.csv": 'Title\n\nid;text\n1;"Déjà; vu"\n2;Again\n',
    "pairs.tsv": "prompt\tcompletion\nOne\tTwo\n",
    "wrapped.json": json.dumps({"data": [{"text": "a"}, {"text": "b"}]}),
    "chats.jsonl": jsonl([{"messages": chat("a", "b") + CALLS, "tools": [{"name": "f"}]}]),
    "shared.jsonl": jsonl(
        [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]
    ),
    "ids.jsonl": jsonl([{"input_ids": [1, 2], "labels": [-100, 2], "attention_mask": [1, 1]}]),
}


@pytest.mark.parametrize("name", FILES)
def test_damaged_data_is_read_or_refused(name, tmp_path):
    tokenize = DocumentTokenizer(chat_tokenizer(), Tally(), 64)
    contents = [damaged(FILES[name].encode(), chance) for chance in map(random.Random, SEEDS)]
    assert_read_or_refused(lambda each: list(tokenize(read_file(write(tmp_path / name, each)))), contents)


@pytest.mark.parametrize("name", [name for name in FILES if "json" in name])
def test_a_row_with_a_value_of_any_type_is_read_or_refused(name, tmp_path):
    def swapped(value, chance):
        if chance.random() < 0.1:
            return chance.choice([None, True, 1.5, -1, 2**70, "", "x", "[{", [], {}, [[]], [None], {"a": 1}])
        if isinstance(value, dict):
            return {key: swapped(each, chance) for key, each in value.items()}
        return [swapped(each, chance) for each in value] if isinstance(value, list) else value

    tokenize, row = DocumentTokenizer(chat_tokenizer(), Tally(), 64), json.loads(FILES[name])
    files = [[row, swapped(row, chance)][:: chance.choice([1, -1])] for chance in map(random.Random, SEEDS)]
    files += [rows[:1] for rows in files]
    assert_read_or_refused(lambda each: list(tokenize(read_file(write(tmp_path / name, each)))), files)


def test_passages_are_the_text_wherever_its_chunks_end():
    for chance in map(random.Random, SEEDS):
        text, size, step = (
            "".join(words(chance) for _ in range(20)),
            chance.randint(1, 40),
            chance.randint(1, 99),
        )
        whole = list(passages([text], size))
        assert "".join(whole) == text and max(map(len, whole)) <= 8 * size
        assert list(passages((text[at : at + step] for at in range(0, len(text), step)), size)) == whole
