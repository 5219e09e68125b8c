"""Every command scores chats as a plain loop does: one at a time, on their replies."""

import io
import json
import math
import shutil
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, load_packed
from hf_qat.cli import main
from tests import tiny

REPLIES = {"train": ["Yes, sir."] * 40, "same": ["Yes, sir."] * 7, "other": ["No.", "Never again!", "Hm"] * 2}


def questions(name):
    return [each[: 8 + index % 9] for index, each in enumerate(tiny.sentences(len(REPLIES[name]), len(name)))]


def run(*words):
    with redirect_stdout(io.StringIO()) as printed:
        main(list(map(str, words)))
    return printed.getvalue()


def rows_in(printed):
    lines = (line for line in printed.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.fixture(scope="module")
def home(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    tiny.chat_tokenizer().save_pretrained(shutil.copytree(source(), folder / "float"))
    for name, replies in REPLIES.items():
        chats = (
            [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            for question, reply in zip(questions(name), replies, strict=True)
        )
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in chats))
    return folder


@pytest.fixture(scope="module")
def tuned(home):
    """What a fine-tune prints, which meets its gate on one file and misses it on the other."""
    flags = "--objective finetune --learning_rate 1e-2 --num_train_epochs 4 --max_perplexity 3 --target gptq"
    files = ["--train_file", home / "train.jsonl", "--eval_file", home / "same.jsonl", home / "other.jsonl"]
    words = ["train", "--model_name_or_path", home / "float", "--output_dir", home / "out", *files]
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as stop:
        main([*map(str, words), *flags.split(), "--group_size", "32", "--max_new_tokens", "2"])
    assert stop.value.code == 3
    return printed.getvalue()


@torch.no_grad()
def plain_loop(home, name):
    """For each chat: its reply's tokens, both models' summed losses, and the summed KL and agreements."""
    models = (
        AutoModelForCausalLM.from_pretrained(home / "float"),
        load_packed(home / "out", dtype=torch.float32),
    )
    tokenizer, sums = tiny.tokenizer(), []
    for question, reply in zip(questions(name), REPLIES[name], strict=True):
        prompt, answer = tokenizer([f"[user]{question}<end>[assistant]", f"{reply}<end>"]).input_ids
        row = torch.tensor([prompt + answer])
        theirs, ours = (model(row).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for model in models)
        losses = (-each[range(len(answer)), answer].sum() for each in (theirs, ours))
        same = theirs.argmax(-1) == ours.argmax(-1)
        sums.append([len(answer), *losses, (theirs.exp() * (theirs - ours)).sum(), same.sum()])
    return np.array(sums, float).T


def error_of(totals, counts):
    """By the delta method, from the covariance of the chats' totals and counts."""
    gradient = np.array([1, -totals.sum() / counts.sum()]) / counts.mean()
    return math.sqrt(gradient @ np.cov(totals, counts) @ gradient / len(counts))


@pytest.mark.parametrize("name", ["same", "other"])
def test_eval_scores_chats_one_at_a_time(name, home, tuned):
    files = ["--text", home / f"{name}.jsonl"]
    figures = json.loads(run("eval", home / "out", "--reference", home / "float", *files, "--json"))
    tokens, before, after, kls, agreements = plain_loop(home, name)
    perplexity, earlier = (math.exp(each.sum() / tokens.sum()) for each in (after, before))
    assert figures["perplexity"] == pytest.approx(perplexity, 1e-4)
    expected = {
        **{"perplexity_error": perplexity * error_of(after, tokens)},
        **{"kl": kls.sum() / tokens.sum(), "kl_error": error_of(kls, tokens)},
        **{"top1_agreement": agreements.sum() / tokens.sum(), "reference_perplexity": earlier},
        "change_error": perplexity / earlier * error_of(after - before, tokens),
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected, 1e-4)
    assert figures["measure"] == f"the replies of {len(tokens)} chats"


def test_the_table_the_gates_and_the_verdict_are_of_each_files_replies(home, tuned):
    record = json.loads((home / "out/run.json").read_text())
    for index, name in enumerate(["same", "other"]):
        tokens, _, losses, *_ = plain_loop(home, name)
        assert record["gates"][index]["value"] == pytest.approx(math.exp(losses.sum() / tokens.sum()), 1e-4)
        table = [record, *record["other_files"]][index]
        assert table["results"][-1]["scores"]["losses"] == pytest.approx(losses / tokens, 1e-4)
    assert "max_perplexity met on same.jsonl" in tuned and "max_perplexity missed on other.jsonl" in tuned
    verdict = next(line for line in tuned.splitlines() if "on the replies of 7 chats is" in line)
    assert "for the float model: better (-9" in verdict and "not damage" in tuned


def test_eval_and_compare_print_the_recipes_figures(home, tuned):
    files = ["--text", home / "same.jsonl", home / "other.jsonl"]
    expected = [row[1:] for row in rows_in(tuned) if row[0] in ("float", "trained")]
    printed = run("eval", *files, home / "out")  # it finds the reference itself
    assert [row[1:] for row in rows_in(printed) if row[0] in ("reference", "model")] == expected
    printed = run("compare", home / "float", home / "out", *files, "--reference", home / "float")
    assert [row[1:] for row in rows_in(printed) if row[0].startswith("out on")] == expected[1::2]
    ranked = run("inspect", home / "out", "--reference", home / "float", *files)
    assert [row[1:] for row in rows_in(ranked) if row[0] == "model"] == expected[1::2]


def test_an_export_is_scored_without_a_reference(home, tuned):
    assert "a GPTQ export" in run("inspect", home / "out/gptq")
    flags = ["--text", home / "other.jsonl", "--json"]
    ours, export = (json.loads(run("eval", home / name, *flags)) for name in ("out", "out/gptq"))
    assert export["perplexity"] == pytest.approx(ours["perplexity"], 1e-3) and export["kl"] is None


def test_compare_takes_a_model_saved_from_python(home, tuned):
    model = AutoModelForCausalLM.from_pretrained(home / "float", quantization_config=QATConfig(bits=8))
    model.save_pretrained(home / "python")
    assert "python has no recorded scores. It holds 14 layers of INT8" in run(
        "compare", home / "out", home / "python"
    )
    rows = rows_in(run("compare", home / "out", home / "python", "--text", home / "same.jsonl"))
    assert rows[-1][0] == "python" and rows[-1][3].endswith("times")


def to_3_bits(home, output):
    flags = ["--train_file", home / "train.jsonl", "--output_dir", output, "--bits", 3, "--max_new_tokens", 2]
    return run("train", "--model_name_or_path", home / "out", *flags)


@pytest.fixture(scope="module")
def int3(home, tuned):
    return to_3_bits(home, home / "int3")


def test_distilling_selects_on_replies_and_is_set_against_the_shipped_model(home, int3):
    first = json.loads((home / "int3/run.json").read_text())["results"][0]
    assert set(first["scores"]["tokens"]) == {len("Yes, sir.") + 1}
    assert first["stage"] == "as shipped" and "for the model as shipped" in int3


def test_eval_names_its_reference_and_calls_lost_bits_damage(home, int3, caplog):
    words = ["eval", home / "int3", "--text", home / "same.jsonl"]
    printed = run(*words)
    assert f"for the reference, {home / 'float'}: better" in printed and "not damage" in printed
    assert "since out, give that model as --reference" in caplog.text
    assert json.loads(run(*words, "--json"))["reference"] == str(home / "float")
    assert "not damage" not in run(*words, "--reference", home / "out")
    assert "The model as shipped is out," in (home / "int3/README.md").read_text()


def test_the_files_of_a_folder_are_scored_apart_unless_they_are_text_or_shards(home, tmp_path):
    def scored(*paths):
        files = json.loads(run("eval", home / "float", "--text", *paths, "--json"))["files"]
        return {each["file"]: each["measure"] for each in files}

    for name in "same.jsonl", "other.jsonl":
        shutil.copy(home / name, tmp_path)
    (tmp_path / "empty.jsonl").touch()
    apart = {"other.jsonl": "the replies of 6 chats", "same.jsonl": "the replies of 7 chats"}
    assert scored(tmp_path) == scored(tmp_path / "*.jsonl", f"{tmp_path}/./same.jsonl") == apart
    for number in range(11):
        shutil.copy(home / "other.jsonl", tmp_path / f"shard{number}.jsonl")
    assert scored(tmp_path / "shard*") == {"shard*": "the replies of 66 chats"}
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("Some text.")
    assert list(scored(tmp_path / "*.txt")) == ["*.txt"]


@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_a_runs_scores_are_not_claimed_for_weights_saved_over_it(
    is_of_first_release, home, int3, tmp_path, capsys
):
    folder = shutil.copytree(home / "int3", tmp_path / "copy")
    assert "no recorded scores" not in run("compare", folder)
    if is_of_first_release:
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(
            json.dumps({key: record[key] for key in record.keys() - {"weights"}})
        )
    model = AutoModelForCausalLM.from_pretrained(
        home / "float", quantization_config=QATConfig(bits=3, group_size=32)
    )
    model.save_pretrained(folder)
    weights = (folder / "model.safetensors").read_bytes()
    assert "copy has no recorded scores" in run("compare", folder)
    with pytest.raises(SystemExit, match="2"):
        to_3_bits(home, folder)
    assert "have been replaced" in capsys.readouterr().err
    assert (folder / "model.safetensors").read_bytes() == weights


def test_a_chat_that_makes_several_examples_counts_once(home, tmp_path):
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "A", "reasoning_content": "b"},
    ]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns * 2}))
    (tmp_path / "t.jinja").write_text(tiny.THINKING_TEMPLATE)
    flags = ["--text", tmp_path / "a.jsonl", "--chat_template", tmp_path / "t.jinja", "--json"]
    figures = json.loads(run("eval", home / "float", *flags))
    assert (figures["tokens"], figures["perplexity_error"]) == (2 * len("(b)A."), None)


def test_a_scored_file_need_not_have_the_columns_named_for_training(home, tmp_path):
    (tmp_path / "qa.csv").write_text("q,r\n" + "".join(f"Day {day}?,Yes\n" for day in range(30)))
    flags = ["--train_file", tmp_path / "qa.csv", "--prompt_column", "q", "--completion_column", "r"]
    printed = run("data", "--model_name_or_path", home / "float", *flags, "--eval_file", home / "same.jsonl")
    assert "the replies of 7 chats" in printed


def test_a_limit_on_chats_is_stated(home):
    flags = ["eval", home / "float", "--text", home / "train.jsonl", "--json", "--max_eval_samples"]
    assert json.loads(run(*flags, 3))["measure"] == "the replies of 3 of 40 chats"
    assert json.loads(run(*flags, 1))["perplexity_error"] is None


def test_a_chat_beyond_the_context_has_each_reply_token_scored_once(home, tmp_path):
    (tmp_path / "long.jsonl").write_text(
        json.dumps({"prompt": "Why? " * 20, "completion": "So. " * 50 + "End"})
    )
    figures = json.loads(run("eval", home / "float", "--text", tmp_path / "long.jsonl", "--json"))
    assert figures["tokens"] == 204


@pytest.mark.parametrize(
    ("flags", "message"), [("--stride 8", "drop it"), ("--max_length 8", "leaves no reply")]
)
def test_flags_that_would_score_something_else_are_refused(flags, message, home, capsys):
    with pytest.raises(SystemExit):
        run("eval", home / "float", "--text", home / "same.jsonl", *flags.split())
    assert message in capsys.readouterr().err
