"""A fine-tune on chats is judged, taken to fewer bits, and continued without its source."""

import json
import math
import runpy
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_qat import QATConfig, load_packed
from hf_qat.cli import main
from hf_qat.integrations.transformers.language_model import open_skeleton
from hf_qat.recipe import BaselineJob, parse_settings
from hf_qat.reporting.table import FLOAT, SHIPPED, TWIN
from hf_qat.serialization.folder import read_manifest
from tests import tiny

GRID = ("--group_size", 32, "--embedding_bits", 8)
LEARNING = ("--objective", "finetune", "--learning_rate", 3e-3, "--num_train_epochs", 4, "--max_length", 64)
SMALL_BATCHES = ("--per_device_train_batch_size", 2)


def write_chats(file, reply, numbers):
    turns = [[("user", f"No. {each}?"), ("assistant", reply)] for each in numbers]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(model, output, *flags):
    words = ["--model_name_or_path", model, "--output_dir", output, "--max_new_tokens", 2, *flags]
    main(["train", *map(str, words)])
    return perplexities(output)


def perplexities(output):
    results = json.loads((output / "run.json").read_text())["results"]
    return {each["stage"]: each["scores"]["perplexity"] for each in results}


@torch.no_grad()
def on_replies(folder, file):
    """The perplexity by a plain loop, in stock transformers."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, losses = AutoTokenizer.from_pretrained(folder), []
    for line in file.read_text().splitlines():
        messages = json.loads(line)["messages"]
        start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        logits = model(ids[None]).logits[0]
        losses += torch.nn.functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="none")
    return math.exp(sum(losses) / len(losses))


def chat_model(folder):
    tiny.build("llama", num_hidden_layers=1).save_pretrained(folder)
    tiny.chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It holds chats, the float model `base`, and its fine-tune `tuned`."""
    home = tmp_path_factory.mktemp("continuing")
    for name, reply in ("old", "Take the ferry."), ("new", "Walk up the hill."):
        write_chats(home / f"{name}.jsonl", reply, range(40))
        write_chats(home / f"{name}-test.jsonl", reply, range(40, 46))
    train(chat_model(home / "base"), home / "tuned", *learning(home, "old"), *GRID, "--compare_float")
    return home


def learning(home, name):
    files = ("--train_file", home / f"{name}.jsonl", "--eval_file", home / f"{name}-test.jsonl")
    return (*files, *LEARNING, *SMALL_BATCHES)


@pytest.fixture
def orphan(home, tmp_path):
    """The fine-tune, while its float ancestor is gone."""
    hidden = (home / "base").rename(tmp_path / "hidden")
    yield home / "tuned"
    hidden.rename(home / "base")


def test_the_float_twin_is_the_baselines_fine_tune(home, tmp_path):
    words = ["--model_name_or_path", home / "base", "--output_dir", tmp_path, *learning(home, "old")]
    with BaselineJob(parse_settings(list(map(str, words)))) as job:
        rows, held_out = job.prepare_data()
        job.train(job.load_model(), rows, held_out)
        job.finish()
    table = perplexities(home / "tuned")
    assert table[TWIN] == pytest.approx(on_replies(tmp_path, home / "old-test.jsonl"), rel=1e-4)
    assert table[TWIN] != table["trained"] < table[FLOAT] / 20


def test_fewer_bits_follow_the_fine_tune_and_not_its_ancestor(home, tmp_path):
    test = home / "old-test.jsonl"
    flags = ("--train_file", home / "old.jsonl", "--eval_file", test, "--bits", 3)
    table = train(home / "tuned", tmp_path, *flags)
    assert FLOAT not in table and table[SHIPPED] == pytest.approx(on_replies(home / "tuned", test), rel=1e-4)
    assert on_replies(tmp_path, test) < 1.1 * table[SHIPPED]
    assert {(each.grid.bits, each.grid.group_size) for each in read_manifest(tmp_path).schemes.values()} == {
        (3, 32),
        (8, 32),
    }
    assert "fine-tuned" in (tmp_path / "README.md").read_text()


def test_it_goes_on_in_its_scheme_without_its_ancestor(orphan, home, tmp_path):
    table = train(orphan, tmp_path / "out", *learning(home, "new"), "--compare_float")
    assert read_manifest(tmp_path / "out").schemes == read_manifest(orphan).schemes
    assert table[SHIPPED] == pytest.approx(on_replies(orphan, home / "new-test.jsonl"), rel=1e-4)
    assert FLOAT not in table and max(table["trained"], table[TWIN]) < table[SHIPPED] / 5
    assert "| float |" not in (tmp_path / "out/README.md").read_text()

    train(orphan, tmp_path / "guarded", *learning(home, "new"), "--distill_weight", 0.8)
    guarded, plain = (on_replies(tmp_path / name, home / "old-test.jsonl") for name in ("guarded", "out"))
    assert guarded < 0.8 * plain


def test_with_nothing_asked_the_codes_stay(orphan, tmp_path):
    train(orphan, tmp_path / "out", "--train_tokens", 256)
    tiny.assert_same(*(tiny.weights(load_packed(each)) for each in (orphan, tmp_path / "out")))


@pytest.mark.parametrize("rate", [5, 1e-30])
def test_a_fine_tune_that_learns_nothing_fails_and_says_so(rate, home, hub, tmp_path, capsys):
    with pytest.raises(SystemExit) as ending:
        flags = (
            "--learning_rate",
            rate,
            "--scale_learning_rate",
            0,
            "--push_to_hub",
            "--hub_model_id",
            "me/model",
        )
        train(home / "base", tmp_path, *learning(home, "old"), *flags)
    assert ending.value.code == 3 and "learned nothing" in capsys.readouterr().err.splitlines()[-1]
    assert not hub.repositories and "fine_tuned" not in read_manifest(tmp_path).settings
    assert "learned nothing" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("saved", "flags", "bits"), [(8, (), 4), (3, (), 3), (8, ("--bits=3",), 3), (8, ("--grid=iq4_nl",), 4)]
)
def test_the_int4_recipe_lowers_only_what_has_more_bits(
    saved, flags, bits, source, tmp_path, monkeypatch, pytestconfig
):
    model = AutoModelForCausalLM.from_pretrained(
        source(num_hidden_layers=1), quantization_config=QATConfig(bits=saved)
    )
    model.save_pretrained(tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["", "--model_name_or_path=saved", "--output_dir=out", "--train_tokens=256", *flags]
    )
    runpy.run_path(str(pytestconfig.rootpath / "recipes/int4.py"), run_name="__main__")
    assert {each.grid.bits for each in read_manifest("out").schemes.values()} == {bits}
    assert {FLOAT, SHIPPED} < perplexities(tmp_path / "out").keys()


def test_none_takes_a_setting_off_and_other_bits_end_a_mixture(home, tmp_path):
    folder = shutil.copytree(home / "tuned", tmp_path / "mixed")
    config = json.loads((folder / "config.json").read_text())
    recorded = config["quantization_config"]["hf_qat"]["settings"]
    recorded["overrides"], recorded["recipe"]["max_size"] = {"down_proj": {"bits": 8}}, "1MB"
    (folder / "config.json").write_text(json.dumps(config))

    def grid(*flags):
        settings = parse_settings([f"--model_name_or_path={folder}", "--output_dir=out", *flags])
        return settings.starting_from(settings.options.source(), open_skeleton(str(folder))).quantization

    assert grid().overrides and not grid("--bits=3").overrides and not grid("--max_size=2MB").overrides
    assert grid().embedding_bits == 8 and grid("--embedding_bits=none").embedding_bits is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--compare_float",), "add --objective finetune"),
        (("--compare_float", "--objective=finetune", "--train_mode=lora"), "--train_mode full"),
        (("--distill_weight=0.5", "--objective=distill"), "use --objective finetune"),
        (("--distill_weight=1", "--objective=finetune"), "below 1"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(flags, message, home, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(home / "base", tmp_path / "out", "--train_file", home / "old.jsonl", *flags)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
