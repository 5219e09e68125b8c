"""Reads the code, the commands and the tables out of the README and the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
USER_PAGES = [name for name in PAGES if name not in ("CHANGELOG.md", "contributing.md", "gpu.md")]


def text(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks(name, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text(name), re.DOTALL | re.MULTILINE)
    return [block for language, block in found if language in languages]


def commands(name):
    """The words of each shell command on a page, in order."""
    scripts = blocks(name, "sh", "bash", "console")
    lines = [line for script in scripts for line in script.replace("\\\n", "").splitlines()]
    programs = ("hf-qat ", "accelerate launch ", "make ", "python ", ".venv/bin/python ")
    typed = (line.removeprefix("$ ") for line in lines)
    return [shlex.split(line, comments=True) for line in typed if line.startswith(programs)]


def parameters(name, heading):
    """The default of each parameter in the tables under a heading, as the page writes it."""
    section = re.search(rf"^## {heading}\n(.*?)(?=^#|\Z)", text(name), re.DOTALL | re.MULTILINE)[1]
    return dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? ?\|", section, re.MULTILINE))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
