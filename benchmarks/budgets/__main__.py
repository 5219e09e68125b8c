"""Runs the cases that have no recorded result, and writes the tables of docs/long_runs.md."""

import argparse
import json
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.budgets.proxy import LENGTH, proxy_folder, proxy_kl, write_training_file
from benchmarks.budgets.runs import STAGES, run_recipe
from benchmarks.machine import describe_cpu
from benchmarks.pages import DOCS, write_tables
from benchmarks.quality.scoring import references_of
from benchmarks.speed.measuring import in_fresh_process
from hf_qat import load_packed
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS
from hf_qat.recipe import as_command
from hf_qat.reporting.table import markdown_table

_RESULTS = Path(__file__).with_name("results.json")
_PROXY, _REAL = "proxy", "EleutherAI/pythia-70m"


class Case(NamedTuple):
    model: str
    grid: str
    calibration_tokens: int
    fresh_tokens: int

    @property
    def name(self) -> str:
        return f"{self.model.rpartition('/')[2]}/{self.grid}/{self.calibration_tokens}+{self.fresh_tokens}"

    @property
    def flags(self) -> list[str]:
        bits = self.grid.removeprefix("int")
        grid = [f"--bits={bits}", "--group_size=64"] if bits.isdecimal() else [f"--grid={self.grid}"]
        split = [f"--calibration_tokens={self.calibration_tokens}"] * bool(self.fresh_tokens)
        return [*grid, *split, f"--train_tokens={self.calibration_tokens + self.fresh_tokens}"]


CASES = [
    *(Case(_PROXY, "int3", 288 << 10, fresh) for fresh in (1 << 18, 1 << 20, 1 << 22)),
    *(Case(_PROXY, grid, 288 << 10, 1 << 20) for grid in ("int4", "int2", "iq4_nl", "nvfp4")),
    *(Case(_REAL, "int3", 1 << 15, fresh) for fresh in (0, 7 << 15)),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budgets", description=__doc__)
    parser.add_argument("--text", action="append", default=[], metavar="NAME=FILE", help="a text to score on")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help=f"such as {CASES[0].name}")
    parser.add_argument("--again", action="store_true", help="measure cases that have a result too")
    parser.add_argument("--cache", type=Path, default=Path("outputs/budgets"), help="for the proxy's text")
    arguments = parser.parse_args()
    cases = [case for case in CASES if any(fnmatchcase(case.name, glob) for glob in arguments.cases)]
    if not cases:
        parser.error(f"no case matches; they are {', '.join(case.name for case in CASES)}")
    cases = [case for case in cases if arguments.again or case.name not in _results()]
    is_scored = arguments.text and all("=" in text for text in arguments.text)
    if not is_scored and any(case.model == _REAL for case in cases):
        parser.error(f"{_REAL} needs --text NAME=FILE")
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for case in cases:
        print(f"Measuring {case.name}", flush=True)
        result = _measure(case, arguments.cache, tuple(arguments.text))
        _RESULTS.write_text(json.dumps({**_results(), case.name: result}, indent=1, sort_keys=True) + "\n")
    write_tables(DOCS / "long_runs.md", _tables(_results()))


def _results() -> dict[str, Any]:
    return json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}


def _measure(case: Case, cache: Path, texts: tuple[str, ...]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=cache) as name:
        scratch, flags = Path(name), [f"--model_name_or_path={case.model}"]
        if case.model == _PROXY:
            write_training_file(cache, case.calibration_tokens + case.fresh_tokens, scratch / "text.jsonl")
            flags = [f"--model_name_or_path={proxy_folder(cache)}", f"--train_file={scratch}/text.jsonl"]
            flags += [f"--max_length={LENGTH}", "--cache_teacher=false"]
        result = in_fresh_process(run_recipe, [*flags, *case.flags], scratch)
        for stage in STAGES:
            model = load_packed(scratch / stage, dtype=torch.float32)
            if case.model == _PROXY:
                result[stage] = {"its own text": proxy_kl(cache, model)}
            else:
                references = references_of(case.model, texts, WINDOW_LENGTH, WINDOWS)
                result[stage] = {label: each.score(model)[0].kl for label, each in references.items()}
    return {**result, "machine": describe_cpu()}


def _tables(results: dict[str, Any]) -> str:
    tables = []
    for model, title in (_PROXY, "The proxy"), (_REAL, _REAL):
        rows = [["Grid", "Tokens", "Scored on", "KL, calibrated", "KL, trained", "Ratio", "Peak", "Cache"]]
        for case in (case for case in CASES if case.model == model and case.name in results):
            result, tokens = results[case.name], f"{case.calibration_tokens:,} + {case.fresh_tokens:,}"
            sizes = [f"{result[key] / 1e6:,.0f} MB" for key in ("peak", "cached")]
            for text, before in result["calibrated"].items():
                after = result["final"][text]
                kls = [f"{before:.4f}", f"{after:.4f}", f"{after / before:.2f}"]
                rows.append([case.grid, tokens, text, *kls, *sizes])
        tables += [f"### {title}\n\n{markdown_table(rows)}\n"] * (len(rows) > 1)
    missing = ", ".join(f"`{case.name}`" for case in CASES if case.name not in results)
    return "\n".join([*tables, *[f"Not run: {missing}.\n"] * bool(missing)])


if __name__ == "__main__":
    with as_command():
        main()
