"""The windows of plain text: the same as from tokenizing it whole, without holding it."""

import json
import tracemalloc

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_qat.evaluation import text_windows
from hf_qat.evaluation.measure import Measure
from tests import tiny

MODELS = [tiny.build("llama")]


def rows_of(path, tokenizer, **settings):
    (file,) = Measure(tokenizer, MODELS, 32, **settings).read([str(path)])
    return file, [row.ids.tolist() for row in file.all_sequences()]


@pytest.mark.parametrize("kind", ["byte-level", "space before a string"])
def test_pieces_give_the_tokens_of_the_whole_text(kind, tmp_path):
    text = " \n \n ".join(" ".join(tiny.sentences(9, seed)) for seed in range(600))
    core = Tokenizer(models.BPE())
    if kind == "byte-level":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    core.train_from_iterator([text[:5000]], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    (path := tmp_path / "text.txt").write_text(text)
    whole = tokenizer(text).input_ids
    starts = [(len(whole) - 32) * index // 15 for index in range(16)]
    file, rows = rows_of(path, tokenizer)
    assert rows == [whole[start : start + 32] for start in starts]
    assert file.measure == "16 windows of 32 tokens"
    rows = rows_of(path, tokenizer, stride=32)[1]
    assert [token for row in rows[:-1] for token in row] == whole[: (len(whole) - 1) // 32 * 32]


@pytest.mark.parametrize("name", ["text.txt", "texts.jsonl"])
@pytest.mark.parametrize("settings", [{"windows": 400}, {"stride": 1}])
def test_every_window_opens_with_one_bos(name, settings, tmp_path):
    texts = [f"<s>{each}" for each in tiny.sentences(8)]
    lines = texts if name == "text.txt" else [json.dumps({"text": each}) for each in texts]
    (tmp_path / name).write_text("\n".join(lines))
    rows = rows_of(tmp_path / name, tiny.bos_tokenizer(), **settings)[1]
    assert len(rows) > 200 and all(row[0] == tiny.BOS != row[1] for row in rows)


def test_windows_that_overlap_are_not_taken_for_independent(tmp_path):
    (tmp_path / "text.txt").write_text("abcdefgh" * 7)
    file, rows = rows_of(tmp_path / "text.txt", tiny.tokenizer())
    assert (len(rows), len(file.units)) == (16, 1)


@pytest.mark.parametrize(
    ("name", "settings"), [("a.txt", {}), ("a.txt", {"stride": 32}), ("a.jsonl", {}), ("chats.jsonl", {})]
)
def test_a_longer_file_is_scored_from_end_to_end_in_the_same_memory(name, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(text_windows, "_MOST_PARTS_TOKENIZED", 2)
    core = Tokenizer(models.WordLevel({"x" * 499: 1, "last": 2, "?": 3}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.TEMPLATE)
    peaks = []
    for count in 1500, 4500:
        texts = [f"{'x' * 499} {'x' * 499}{' last' * (index > 0.8 * count)}" for index in range(count)]
        chats = [[{"role": role, "content": each} for role in ("user", "assistant")] for each in texts]
        rows = (
            [{"messages": each} for each in chats] if "chats" in name else [{"text": each} for each in texts]
        )
        (tmp_path / name).write_text("\n".join(texts if name == "a.txt" else map(json.dumps, rows)))
        tracemalloc.start()
        (file,) = Measure(tokenizer, MODELS, max_eval_samples=10, **settings).read([str(tmp_path / name)])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert 2 not in file.units[0][0].ids and 2 in file.units[-1][-1].ids
    assert peaks[1] < peaks[0] + 1_000_000  # the files differ by at least 3 MB
