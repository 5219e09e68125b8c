"""The commands that the docs show run as they are written, with a tiny model under each model's name."""

import json
import re
import runpy
import shutil
import sys
from contextlib import chdir
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import TrainingArguments

from hf_qat.cli import main
from hf_qat.recipe import parse_settings
from tests import tiny
from tests.compatibility import pages

FLOAT_MODELS = [
    *("MODEL", "baseline", "Qwen/Qwen3-0.6B"),
    *("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
]
FINISHED_RUNS = ["DIR", "out", "int8", "int4", "saved-from-python"]
SHORT_ANSWERS = "--max_new_tokens=2"
"""A model with random weights never ends an answer by itself."""
SHORT_RUN = ["--use_cpu", "--bf16=false", "--train_tokens=512", "--max_steps=3", SHORT_ANSWERS]
SUBCOMMANDS = ["train", "plan", "data", "inspect", "eval", "export", "compare"]
FLAGS_OF_OTHER_PROGRAMS = {
    *("--mixed_precision", "--num_cpu_threads_per_process", "--tensor-parallel-size"),
    *("--again", "--all_tokens", "--cache", "--cases", "--integer_kernels", "--resume", "--speed"),
}
"""Those of Accelerate, vLLM and the benchmarks."""


@pytest.fixture(scope="module")
def named_files(tmp_path_factory):
    """A folder with the models and the data that the pages name, and a finished run in `finished`."""
    folder = tmp_path_factory.mktemp("docs")
    with chdir(folder):
        model = tiny.build("llama", num_hidden_layers=1, max_position_embeddings=128)
        for name in FLOAT_MODELS:
            model.save_pretrained(name)
            tiny.chat_tokenizer(tiny.THINKING_TEMPLATE).save_pretrained(name)
        for name in ("text.txt", "test.txt"):
            Path(name).write_text(" ".join(tiny.sentences(20)))
        Path("prompts.txt").write_text("The cat\n")
        chats = (
            [{"role": "user", "content": f"Day {day}?"}, {"role": "assistant", "content": reply}]
            for day, reply in enumerate(tiny.sentences(24))
        )
        Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        targets = ["--target", "gguf", "gptq"]
        main(["train", "--model_name_or_path=MODEL", "--output_dir=finished", *targets, *SHORT_RUN])
    return folder


def help_flags(subcommand, capsys):
    with pytest.raises(SystemExit):
        main([subcommand, "--help"])
    return set(re.findall(r"--\w+", capsys.readouterr().out))


def value_of(flag, words):
    return words[words.index(flag) + 1] if flag in words else None


def run_script(script, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(pages.ROOT / script), run_name="__main__")


def run_training(start, flags):
    """Runs `start` briefly. A run that would download a benchmark's data only has its flags parsed."""
    if "--tasks" in flags:
        assert parse_settings(flags)
        return
    output = Path(value_of("--output_dir", flags))
    shutil.rmtree(output, ignore_errors=True)
    start([*flags, *SHORT_RUN])
    assert (output / "model.safetensors").is_file()


def run_command(words, monkeypatch, capsys):
    match words:
        case ["hf-qat", "train", *flags]:
            run_training(lambda flags: main(["train", *flags]), flags)
        case ["hf-qat", subcommand, *flags] if "--tasks" in flags:
            assert {word for word in flags if word.startswith("--")} <= help_flags(subcommand, capsys)
        case ["hf-qat", *flags]:
            main([*flags, *[SHORT_ANSWERS] * (flags[0] == "eval")])
            assert capsys.readouterr().out
        case ["accelerate", "launch", *rest]:
            script = next(word for word in rest if word.endswith(".py"))
            flags = rest[rest.index(script) + 1 :]
            if config := value_of("--config_file", rest):  # tests/distributed starts several processes
                assert (pages.ROOT / config).is_file() and parse_settings(flags)
            else:
                run_training(lambda flags: run_script(script, flags, monkeypatch), flags)
        case ["python", script, *arguments] if script.startswith("examples/"):
            earlier = set(Path().glob("*.jsonl"))
            run_script(script, arguments, monkeypatch)
            for file in set(Path().glob("*.jsonl")) - earlier:
                file.write_text("".join(file.read_text().splitlines(keepends=True)[:24]))


def runs_the_product(words):
    return words[0] in ("hf-qat", "accelerate") or words[1].startswith("examples/")


@pytest.mark.parametrize(
    "page", [page for page in pages.USER_PAGES if any(map(runs_the_product, pages.commands(page)))]
)
@pytest.mark.slow("finetune.md", "runtimes.md")
def test_the_commands_of_a_page_run_in_order(page, named_files, tmp_path, monkeypatch, capsys):
    shutil.copytree(named_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in FINISHED_RUNS:
        shutil.copytree("finished", name)
    for words in filter(runs_the_product, pages.commands(page)):
        capsys.readouterr()
        run_command(words, monkeypatch, capsys)


def test_the_flags_that_the_docs_name_exist(capsys):
    offered = {flag for subcommand in SUBCOMMANDS for flag in help_flags(subcommand, capsys)}
    offered |= {f"--{field.name}" for field in fields(TrainingArguments)}
    named = {flag for page in pages.USER_PAGES for flag in re.findall(r"`(--[\w-]+)", pages.text(page))}
    assert named and not named - offered - FLAGS_OF_OTHER_PROGRAMS


def test_the_make_targets_and_benchmarks_that_the_docs_run_exist():
    commands = [words for page in pages.PAGES for words in pages.commands(page)]
    targets = {words[1] for words in commands if words[0] == "make"}
    assert targets and targets <= set(re.findall(r"^([\w-]+):", (pages.ROOT / "Makefile").read_text(), re.M))
    modules = {words[2] for words in commands if words[1] == "-m"}
    assert modules and not [module for module in modules if find_spec(module) is None]


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", pages.text(page)):
        target = pages.PAGES[page].parent / path if path else pages.PAGES[page]
        assert target.exists(), f"{page} links to {path}"
        assert not anchor or anchor in pages.anchors(target), f"{page} links to {path}#{anchor}"
