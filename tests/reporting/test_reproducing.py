"""The command in a run's card, run again in a folder that holds the inputs under the names that it gives."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from hf_qat.cli import main
from hf_qat.recipe import Job, budget, memory, parse_settings
from hf_qat.recipe.delivery import launch_command
from hf_qat.serialization.redaction import Redactor
from tests import tiny

_FINE_TUNE = ["--objective", "finetune", "--learning_rate", "3e-3"]


def chats(start):
    rows = (
        {"messages": [{"role": "user", "content": f"Day {day}?"}, {"role": "assistant", "content": text}]}
        for day, text in enumerate(tiny.sentences(24, seed=start), start)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def inputs(source, tmp_path, monkeypatch):
    """In the working directory, under paths that no card may hold."""
    home = tmp_path / "first/ada"
    shutil.copytree(source(num_hidden_layers=1), home / "out")  # the usual name of the output
    files = {
        "en/chats.jsonl": chats(0),
        "fr/chats.jsonl": chats(50),
        "my.jinja": "{{ mark }}" + tiny.TEMPLATE,
        "table.csv": "id\tbody\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(tiny.sentences(60))),
        "run.yaml": "bits: 3\noverrides: {down_proj: {bits: 8}}\nmodules_to_not_convert: [q_proj, k_proj]\n",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    monkeypatch.chdir(home.parent)
    return home


def files_of(folder):
    """The report and the records hold timings."""
    timed = ("report.html", "run.json", "hf_qat_files.json")
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in timed}


def assert_reproduces(first, home, copies):
    card = (first / "README.md").read_text()
    assert not re.search(r"\bada\b", card + (first / "config.json").read_text())
    words = shlex.split(re.search("```bash\n(.*?)```", card, re.DOTALL)[1].replace("\\\n", ""))
    elsewhere = home.parents[1] / "second"
    for name, original in {"out": "out", **copies}.items():
        (elsewhere / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (home / original).is_dir() else shutil.copy)(home / original, elsewhere / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(elsewhere)
        if words[0] == "hf-qat":
            main(words[1:])
        else:  # without the script's defaults, which the command has to spell out
            with Job(parse_settings(words[3:]), words[2]) as job:
                job.run()
    assert files_of(elsewhere / words[words.index("--output_dir") + 1]) == files_of(first)
    return words


def train(*flags):
    main(["train", "--model_name_or_path", "ada/out", "--output_dir", "result", *flags])
    return Path("result").absolute()


def test_a_fine_tune_on_all_of_its_text(inputs):
    table = ["--train_file", "ada/table.csv", "--delimiter", "\t", "--text_column", "body"]
    assert_reproduces(train(*_FINE_TUNE, *table), inputs, {"table.csv": "table.csv"})


@pytest.mark.slow
def test_a_fine_tune_with_a_budget_on_files_of_one_name_and_a_template(inputs):
    first = train(
        *(*_FINE_TUNE, "--train_tokens", "1500", "--train_file", "ada/fr/chats.jsonl", "ada/en/chats.jsonl"),
        *("--chat_template", str(inputs / "my.jinja"), "--chat_template_kwargs", '{"mark": "/a/b  "}'),
        "--max_new_tokens=2",
    )
    copies = {"1/chats.jsonl": "fr/chats.jsonl", "2/chats.jsonl": "en/chats.jsonl", "my.jinja": "my.jinja"}
    assert_reproduces(first, inputs, copies)


def test_a_script_with_a_config_and_what_the_clock_the_memory_and_the_device_chose(inputs, monkeypatch):
    flags = ["--model_name_or_path", "ada/out", "--output_dir", "result", "--config", "ada/run.yaml"]
    with monkeypatch.context() as patch:
        patch.setattr(budget, "_seconds_per_token", lambda *_: 60 / (budget._FIXED_COST + 6000))
        patch.setattr(memory.MemoryPlan, "fits", lambda _, s: s.train_mode == "lora" and s.batch_rows == 1)
        patch.setattr("hf_qat.recipe.arguments.fastest_dtype", lambda _: torch.bfloat16)
        with Job(parse_settings([*flags, "--max_minutes=1"], group_size=32), "recipes/int8.py") as job:
            job.run()
    assert "--max_minutes" not in assert_reproduces(Path("result").absolute(), inputs, {})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"train_file": ["data/a.txt", "~/b.txt", "./data/a.txt"]},
            {"train_file": ["a.txt", "b.txt", "a.txt"]},
        ),
        ({"train_file": ["1/a.txt", "x/a.txt", "a.txt"]}, {"train_file": ["1/a.txt", "2/a.txt", "a.txt"]}),
        ({"train_file": "/home/ada/**/train/*.txt"}, {"train_file": "**/train/*.txt"}),
        (
            {"model_name_or_path": "/a/m", "teacher": "/b/m/", "chat_template": "/a/m"},
            {"model_name_or_path": "1/m", "teacher": "2/m", "chat_template": "1/m"},
        ),
        ({"teacher": "org/m", "text_column": "a  b"}, {"teacher": "org/m", "text_column": "a  b"}),
    ],
)
def test_cut_paths_stay_apart_and_are_not_cut_again(given, expected):
    assert Redactor(given).settings == expected == Redactor(expected).settings


def test_the_command_names_the_launcher_of_several_processes():
    scripts = {"/home/ada/int4.py": "int4.py", "hf-qat train": "--no_python hf-qat train"}
    for script, program in scripts.items():
        command = Redactor({}).command(launch_command(script, processes=4))
        assert command.startswith(f"accelerate launch --multi_gpu --num_processes 4 {program} \\")
