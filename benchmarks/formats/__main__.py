"""Measures what has no recorded result, one case at a time, then writes the tables of docs/grids.md."""

import argparse
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.formats import llama_tools, runs
from benchmarks.formats.cases import CASES, Case
from benchmarks.formats.report import write_report
from benchmarks.formats.results import cached, collect, read_results, record, rival, size_limit
from benchmarks.machine import describe_cpu
from benchmarks.quality.cases import OURS
from hf_qat.errors import QATError
from hf_qat.recipe import as_command


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("--text", action="append", default=[], metavar="NAME=FILE", help="a text to score on")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help=f"such as {CASES[0].name}")
    parser.add_argument("--again", action="store_true", help="measure cases that have a result too")
    parser.add_argument("--speed", action="store_true", help="time our GGUF files beside these peers' files")
    parser.add_argument("--cache", type=Path, default="outputs/formats", help="keeps every case's files")
    arguments = parser.parse_args()
    cache = arguments.cache.resolve()
    if not all("=" in text for text in arguments.text):
        parser.error("write --text as NAME=FILE")
    if arguments.again and not arguments.text:
        parser.error("--again needs a --text to score on")
    texts = {name: Path(file) for name, _, file in (text.partition("=") for text in arguments.text)}
    cases = [case for case in CASES if any(fnmatchcase(case.name, glob) for glob in arguments.cases)]
    if not cases:
        parser.error(f"no case matches; they are {', '.join(case.name for case in CASES)}")
    if (texts or arguments.speed) and any(c.is_gguf for c in cases) and not shutil.which("llama-perplexity"):
        parser.error("the GGUF cases need llama.cpp's programs on the PATH")
    for name, file in texts.items():
        _check_text(name, file, cases, cache, arguments.again)
    for case in cases if texts else []:
        _measure(case, texts, cache, arguments.again)
    for case in cases if arguments.speed else []:
        _time_against(case, cache)
    collect(cache)
    write_report(read_results(cache))


def _check_text(name: str, file: Path, cases: list[Case], cache: Path, again: bool) -> None:
    if not file.is_file():
        raise QATError(f"{file} is not a file: give a plain text for {name}.")
    for case, result in read_results(cache).items():
        is_other = name in result["scores"] and result["scores"][name]["text"] != llama_tools.digest(file)
        if is_other and not (again and case in cases):
            raise QATError(f"{case.name} was scored on another {name} than {file}: give yours a new name.")
    for model in {case.model for case in cases if case.is_gguf}:
        llama_tools.require_enough_text(model, file)


def _measure(case: Case, texts: dict[str, Path], cache: Path, again: bool) -> None:
    results = read_results(cache)
    if not again and case in results and texts.keys() <= results[case]["scores"].keys():
        return
    print(f"Measuring {case.name}", flush=True)
    if again or not cached(case, cache).exists():
        max_size = size_limit(case, results)
        cached(case, cache).unlink(missing_ok=True)
        results[case] = runs.make(case, cache, max_size)
        record(case, results[case], cache)
    for name, file in texts.items():
        if name not in results[case]["scores"]:
            results[case]["scores"][name] = runs.score(case, cache, file)
            record(case, results[case], cache)


def _time_against(peer: Case, cache: Path) -> None:
    results = read_results(cache)
    if peer.method == OURS or not peer.is_gguf or peer not in results:
        return
    if (ours := rival(peer, results)) is None:
        print(f"Not timing {peer.name}: we have no file as small.")
    elif absent := [case.name for case in (ours, peer) if not cached(case, cache).exists()]:
        print(f"Not timing {peer.name}: the cache lacks {' and '.join(absent)}, which --again makes.")
    else:
        ratios = llama_tools.speed_ratios(*(case.folder(cache) / runs.GGUF_NAME for case in (ours, peer)))
        origin = {"machine": describe_cpu(), "llama.cpp": llama_tools.version()}
        results[ours].setdefault("speed", {})[peer.name] = {**ratios, **origin}
        record(ours, results[ours], cache)


if __name__ == "__main__":
    with as_command():
        main()
