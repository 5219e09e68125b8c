import bz2
import gzip
import json
import lzma
import pickle
import zipfile

import datasets
import pyarrow
import pytest
import torch

from hf_qat.data.documents import read_dataset, read_file
from hf_qat.errors import QATError
from tests import tiny
from tests.data.samples import jsonl, texts, write

TEXTS = tiny.sentences(12)
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CARD = """---
configs:
- config_name: first
  data_files: [{split: train, path: a.jsonl}]
- config_name: second
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
---
"""


def lz4(content):
    return pyarrow.compress(content, "lz4", asbytes=True)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("BZ2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", zstd),
        ("zstd", zstd),
        ("gzip", gzip.compress),
        ("lz4", lz4),
    ],
)
def test_compressed_files(suffix, compress, tmp_path):
    for name in f"a.jsonl.{suffix}", "a.jsonl":
        assert texts(write(tmp_path / name, compress(jsonl(ROWS).encode()))) == TEXTS
    assert texts(write(tmp_path / f"unpacked.jsonl.{suffix}", ROWS)) == TEXTS
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(f"a.jsonl.{suffix}", compress(jsonl(ROWS).encode()))
    assert texts(tmp_path / "a.zip") == TEXTS


def test_folders_globs_and_zips(tmp_path):
    files = {
        "a.jsonl": jsonl(ROWS[:5]),
        "more/b.json": json.dumps(ROWS[5:]),
        "README.md": "Hi",
        ".x.json": "?",
    }
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, content in files.items():
            write(tmp_path / "set" / name, content)
            archive.writestr(name, content)
    for path in ("set", "set/**/*.json*", "all.zip"):
        assert texts(tmp_path / path) == TEXTS
    write(tmp_path / "set/notes.txt", "Notes")
    with pytest.raises(QATError, match="json and text files: choose the files with a glob"):
        texts(tmp_path / "set")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("a.json", {"version": "1.0", "data": ROWS}, TEXTS),
        ("a.json", TEXTS, TEXTS),
        ("a.json", {"text": "Hi.", "tags": ["greeting", "short"]}, ["Hi."]),
        ("a.json", {"body": "A text that is longer than its tags.", "tags": ["a"]}, None),
        ("no suffix", ROWS, TEXTS),
    ],
)
def test_shapes_of_json(name, value, expected, tmp_path):
    assert texts(write(tmp_path / name, json.dumps(value))) == (expected or [value["body"]])


def test_parquet_and_saved_sets(tmp_path):
    table = datasets.Dataset.from_list(ROWS).rename_column("text", " Text")
    table.to_parquet(tmp_path / "a [1].PARQUET")
    table.with_format("torch").save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=table, test=table.select([3])).save_to_disk(tmp_path / "two")
    for name in ("a [1].PARQUET", "one", "two"):
        assert texts(tmp_path / name) == TEXTS
    assert [each.text for each in read_dataset(str(tmp_path / "two"), None, "test")] == [TEXTS[3]]
    with pytest.raises(QATError, match=r"no split 'dev'.*\['train', 'test'\]"):
        read_dataset(str(tmp_path / "two"), None, "dev")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_by_config_and_split(streaming, tmp_path):
    for name, content in {"README.md": CARD, "a.jsonl": ROWS[:2], "b.jsonl": ROWS[2:]}.items():
        write(tmp_path / name, content)

    def read(config="second", split="test"):
        return read_dataset(str(tmp_path), config, split, streaming=streaming)

    shuffled = [each.text for each in read().shuffled(0, tmp_path)]
    assert shuffled != TEXTS[2:] and sorted(shuffled) == sorted(TEXTS[2:])
    before = read().fingerprint()
    assert before == read().fingerprint() != read(split="train").fingerprint()
    write(tmp_path / "b.jsonl", ROWS[3:])
    assert read().fingerprint() != before
    for config, split in ("third", "test"), ("first", "test"):
        with pytest.raises(QATError, match="--dataset_config_name and --dataset_split"):
            read(config, split)


def test_a_seed_gives_files_and_tables_one_order_that_keeps_each_rows_number(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for path in write(tmp_path / "a.jsonl", ROWS), str(tmp_path / "saved"):
        for seed in 0, 1:
            order = torch.randperm(len(ROWS), generator=torch.Generator().manual_seed(seed)).tolist()
            drawn = [(each.text, each.place.split()[-1]) for each in read_file(path).shuffled(seed, tmp_path)]
            assert drawn == [(TEXTS[index], str(index + 1)) for index in order]


def test_no_code_is_run_from_a_data_set(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write(tmp_path / "set/set.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(QATError):
        list(read_dataset(str(tmp_path / "set"), None, "train"))
    with pytest.raises(QATError, match="save its rows as JSONL"):
        list(read_file(write(tmp_path / "a.pkl", pickle.dumps(Touch()))))
    assert not (tmp_path / "ran").exists()
