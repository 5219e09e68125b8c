"""Runs the cases that have no recorded result, one at a time, then writes the table and the plot."""

import argparse
import json
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.machine import describe_cpu
from benchmarks.quality.cases import CASES, Case
from benchmarks.quality.report import RESULTS, read_results, write_report
from benchmarks.quality.runs import run_case
from benchmarks.quality.scoring import references_of
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS
from hf_qat.recipe import as_command

LONG_WINDOW, LONG_WINDOWS = 4096, 2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--text", action="append", default=[], metavar="NAME=FILE", help="a text to score on")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help=f"such as {CASES[0].name}")
    parser.add_argument("--again", action="store_true", help="measure cases that have a result too")
    arguments = parser.parse_args()
    texts = tuple(arguments.text)
    if not all("=" in text for text in texts):
        parser.error("write --text as NAME=FILE")
    cases = [case for case in CASES if any(fnmatchcase(case.name, glob) for glob in arguments.cases)]
    if not cases:
        parser.error(f"no case matches; they are {', '.join(case.name for case in CASES)}")
    for case in cases if texts else []:
        if arguments.again or case.name not in read_results():
            _measure(case, texts)
    write_report()


def _measure(case: Case, texts: tuple[str, ...]) -> None:
    print(f"Measuring {case.name}", flush=True)
    short, stages = references_of(case.model, texts, WINDOW_LENGTH, WINDOWS), {}
    long = references_of(case.model, texts[:1], LONG_WINDOW, LONG_WINDOWS) if case.has_long_windows else {}
    with tempfile.TemporaryDirectory() as scratch:
        for outcome in run_case(case, Path(scratch)):
            references = short | long if outcome.stage == "final" else short
            scores = {
                name: reference.score(outcome.model)[0].means() for name, reference in references.items()
            }
            stages[outcome.stage] = {"seconds": round(outcome.seconds), "scores": scores}
            if outcome.weight_bytes:
                stages[outcome.stage]["bytes"] = outcome.weight_bytes
    results = {**read_results(), case.name: {"machine": describe_cpu(), "stages": stages}}
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    with as_command():
        main()
