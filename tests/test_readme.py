"""The README's examples, run on a tiny model."""

import re
import runpy
import shlex
from pathlib import Path

import torch

from hf_qat.cli import main
from hf_qat.recipe import parse_settings
from tests import tiny

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_python_example_runs(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"name": source(), "args": tiny.arguments(tmp_path), "data": tiny.dataset()}
    exec("\n".join(blocks("python")), names)
    for loaded in ("expanded", "packed"):
        torch.testing.assert_close(tiny.logits(names[loaded]), tiny.logits(names["model"]), atol=1e-5, rtol=0)


def test_the_commands_run(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(" ".join(tiny.sentences(20)))
    commands = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]
    ours = [
        [source() if word == "MODEL" else word for word in words[1:]]
        for words in commands
        if words[0] == "hf-qat"
    ]
    for words in ours:
        main([*words, *["--train_tokens=512"] * (words[0] == "train")])
    assert len(ours) > 1 and Path("out/model.safetensors").exists()
    for target in (words[1] for words in commands if words[0] == "make"):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_the_walk_through_names_real_flags_and_files(tmp_path):
    page = (ROOT / "docs/finetune.md").read_text(encoding="utf-8").replace("\\\n", "")
    runpy.run_path(str(ROOT / "examples/ferry_chats.py"))["main"](tmp_path)
    commands = re.findall(r"^hf-qat (?:train|data) (.*)", page, re.MULTILINE)
    runs = [parse_settings(["--output_dir=out", *shlex.split(each)]).options for each in commands]
    named = {file for run in runs for file in [*run.train_file, *(run.eval_file or ())]}
    assert named == {file.name for file in tmp_path.iterdir()}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            headings = (
                re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
            )
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, f"{page.name} links to {path}#{anchor}"
