"""The sequences that a job trains on and holds out, against the file that they came from."""

import re
import shutil
from collections import Counter

import pytest

from hf_qat.cli import main
from hf_qat.recipe import Job, parse_settings
from tests import tiny
from tests.data.samples import chat, write


@pytest.fixture
def flags(source, tmp_path):
    def make(rows, *more, context=64, tokenizer=None, objective="finetune"):
        model = shutil.copytree(source(max_position_embeddings=context), tmp_path / "m", dirs_exist_ok=True)
        (tokenizer or tiny.chat_tokenizer()).save_pretrained(model)
        data = write(tmp_path / "a.jsonl", rows)
        return ["--model_name_or_path", str(model), "--train_file", data, "--objective", objective, *more]

    return make


@pytest.fixture
def parts(flags, tmp_path):
    """The training sequences and the held-out ones."""

    def make(*args, **options):
        words = [*flags(*args, **options), "--output_dir", str(tmp_path / "out")]
        with Job(parse_settings(words)) as job:
            return [[rows[index] for index in range(len(rows))] for rows in job.prepare_data()]

    return make


def chats(count, reply=lambda number: f"<{number}>"):
    return [{"messages": chat(f"Q{number}", reply(number))} for number in range(count)]


def learned(rows):
    return [tiny.tokenizer().decode(row["labels"][row["labels"] >= 0]) for row in rows]


def test_long_chats_are_whole_and_each_is_a_sequence(parts):
    rows = [{"messages": chat("q" * (7 * n), f"<{n}>" + "a" * 30)} for n in range(100)]
    training, held_out = parts(rows, context=2048)
    assert sorted(learned(training + held_out)) == sorted(f"<{n}>{'a' * 30}<end>" for n in range(100))
    assert max(len(row["input_ids"]) for row in training + held_out) > 740
    assert len(held_out) == 10


@pytest.mark.parametrize("objective", ["finetune", "distill"])
def test_a_chat_beyond_the_context_has_each_token_learned_once(objective, parts):
    reply = "".join(f"{number}," for number in range(100))
    rows = [*chats(3), {"messages": chat("why " * 30, reply)}]
    training, _ = parts(rows, tokenizer=tiny.bos_tokenizer(), objective=objective)
    prompt = f"[user]{'why ' * 30}<end>[assistant]" * (objective == "distill")
    windows = [text for text in learned(training) if not re.search(r"<\d>", text)]
    assert "".join(windows) == tiny.tokenizer().decode(
        tiny.bos_tokenizer().encode(f"{prompt}{reply}<end>")[1:]
    )
    assert all(len(row["input_ids"]) <= 64 and row["input_ids"][0] == tiny.BOS for row in training)


def test_of_two_long_documents_only_what_is_scored_is_held_out(parts):
    texts = [" ".join(tiny.sentences(60, seed)) for seed in (1, 2)]
    training, held_out = (
        [token for row in rows for token in row["input_ids"].tolist()]
        for rows in parts([{"text": text} for text in texts])
    )
    assert Counter(training + held_out) == Counter(tiny.tokenizer().encode("<end>".join([*texts, ""])))
    assert 0.08 < len(held_out) / len(training) < 0.12
    assert tiny.tokenizer().decode(held_out) not in tiny.tokenizer().decode(training)


@pytest.mark.parametrize("objective", ["finetune", "distill"])
def test_every_sequence_opens_with_one_bos(objective, parts):
    # The first sequence would end right before the second document's own BOS.
    rows = [{"text": "<s>" * (n % 2) + "x" * (62 if n % 3 else 150)} for n in range(12)]
    training, held_out = parts(rows, tokenizer=tiny.bos_tokenizer(), objective=objective)
    assert {(row["input_ids"][:2] == tiny.BOS).tolist() == [True, False] for row in training + held_out} == {
        True
    }


def test_few_chats_are_held_out_and_no_copy_of_them_is_trained_on(parts):
    training, held_out = map(learned, parts(chats(60) * 2))
    assert len(held_out) == len(set(held_out)) == 8 and not set(held_out) & set(training)
    assert Counter(training) == {f"<{n}><end>": 2 for n in range(60) if f"<{n}><end>" not in held_out}


def test_chats_without_copies_are_held_out_first(parts):
    training, held_out = parts(chats(60) + chats(40))
    assert len(training) + len(held_out) == 100


def test_texts_and_chats_in_one_file_are_both_learned(parts):
    texts = tiny.sentences(40)
    training, held_out = parts(chats(20) + [{"text": text} for text in texts])
    for rows in training, held_out:
        assert {"[user]" in tiny.tokenizer().decode(row["input_ids"]) for row in rows} == {True, False}
    plain = [
        row["input_ids"]
        for row in training + held_out
        if "[user]" not in tiny.tokenizer().decode(row["input_ids"])
    ]
    assert sum(map(len, plain)) == sum(len(text) + 1 for text in texts)
    assert {f"<{n}><end>" for n in range(20)} <= set(learned(training + held_out))


def test_a_budget_says_what_it_leaves_out(flags, capsys):
    main(["data", *flags(chats(300), "--train_tokens", "500")])
    shown = capsys.readouterr().out
    read = int(re.search(r"Documents: (\d+) \(drawn at random from 300", shown)[1])
    assert f"leaves out up to {300 - read} documents" in shown and "drop --train_tokens" in shown
    assert 470 < int(re.search(r"Training: .* with (\d+) tokens", shown)[1]) <= 500


def test_one_long_chat_costs_only_its_own_tokens(flags, cache, capsys):
    words = flags([*chats(500), {"messages": chat("Hi", "a" * 8000)}], context=8192)
    main(["data", *words])
    shown = capsys.readouterr().out
    assert "Dropped or cut: nothing" in shown and "the longest has 8,021" in shown
    assert float(re.search(r"([\d.]+)% is padding", shown)[1]) < 1
    assert sum(file.stat().st_size for file in cache.glob("data-*/*")) < 8 * (500 * 30 + 8021)

    peaks = []
    for cut in [], ["--max_length", "512"]:
        main(["plan", *words, *cut])
        peaks.append(capsys.readouterr().out)
    assert ["or one example of up to 8,021" in each for each in peaks] == [True, False]


def test_few_chats_are_more_than_one_update(flags, capsys):
    main(["data", *flags(chats(40))])
    assert int(re.search(r"Batches in an epoch: (\d+)", capsys.readouterr().out)[1]) >= 8


def test_prompts_without_replies_are_distilled_and_scored_on_all_tokens(parts):
    rows = [{"messages": chat(f"Q{number}")} for number in range(12)]
    training, held_out = parts(rows, objective="distill")
    assert sorted(learned(training + held_out)) == sorted(f"user]Q{number}<end>" for number in range(12))
