"""Measures whatever has no recorded result, and writes the tables of docs/runtimes.md."""

import argparse
import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from benchmarks.machine import describe_cpu
from benchmarks.pages import DOCS, write_tables
from benchmarks.quality.cases import OURS
from benchmarks.runtimes import measures
from benchmarks.runtimes.files import FILES, folder_of, make, saved_folder, size_of
from hf_qat.evaluation.scoring import WINDOWS
from hf_qat.recipe import as_command
from hf_qat.reporting.table import markdown_table

_RESULTS = Path(__file__).with_name("results.json")
_WINDOWS_IN_RUNTIME = {"mlx": 1, "onnx": WINDOWS, "libtorch": 2}
"""Of each text. On a CPU, MLX takes minutes for one."""
_TITLES = {"mlx": "MLX", "onnx": "ONNX", "libtorch": "LibTorch"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtimes", description=__doc__)
    parser.add_argument("--text", action="append", default=[], metavar="NAME=FILE", help="a text to score on")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help=f"such as {FILES[0]}")
    parser.add_argument("--again", action="store_true", help="measure cases that have a result too")
    parser.add_argument(
        "--cache", type=Path, default=Path("outputs/runtimes"), help="for the files; ours stay"
    )
    arguments = parser.parse_args()
    if not all("=" in text for text in arguments.text):
        parser.error("write --text as NAME=FILE")
    texts = {label: Path(file) for label, _, file in (text.partition("=") for text in arguments.text)}
    for name in (
        name for name in FILES if texts and any(fnmatchcase(name, each) for each in arguments.cases)
    ):
        if arguments.again or name not in _results():
            print(f"Measuring {name}", flush=True)
            result = _measure(name, texts, arguments.cache.absolute())
            _RESULTS.write_text(json.dumps({**_results(), name: result}, indent=1, sort_keys=True) + "\n")
    write_tables(DOCS / "runtimes.md", _tables(_results()))


def _results() -> dict[str, Any]:
    return json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}


def _measure(name: str, texts: dict[str, Path], cache: Path) -> dict[str, Any]:
    (runtime, method), folder = name.split("/"), folder_of(name, cache)
    result = {"settings": make(name, cache), "bytes": size_of(folder), "machine": describe_cpu()}

    def kls(logits_of: measures.Logits, windows: int = WINDOWS) -> dict[str, float]:
        return {label: measures.kl(logits_of, file, cache, windows) for label, file in texts.items()}

    if runtime == "mlx":
        result["kl"] = kls(measures.in_transformers(folder, is_mlx=True))
    elif runtime == "onnx":
        result["kl"] = kls(measures.in_runtime(runtime, folder))
    if method != OURS:
        return result
    saved, windows = saved_folder(runtime, cache), _WINDOWS_IN_RUNTIME[runtime]
    own = next(each for each in FILES if each.startswith(runtime))
    if own != name and not folder_of(own, cache).exists():
        make(own, cache)
    return result | {
        "saved bytes": size_of(saved),
        "saved kl": kls(measures.in_transformers(saved), windows),
        "runtime kl": result["kl"]
        if windows == WINDOWS
        else kls(measures.in_runtime(runtime, folder), windows),
        "reply": measures.reply(runtime, folder),
        "speed": measures.speed(runtime, folder, saved if own == name else folder_of(own, cache)),
    }


def _tables(results: dict[str, Any]) -> str:
    texts = list(dict.fromkeys(text for each in results.values() for text in each.get("kl", ())))
    peers = [["Runtime", "Method", "Size", *(f"KL, {text}" for text in texts), "Our KL over it"]]
    exports = [["Runtime", "KL there over ours", "Size over the saved model's", "Speed", "Reply"]]
    for name, result in ((name, results[name]) for name in FILES if name in results):
        runtime, method = name.split("/")
        if "kl" in result:
            ours = results.get(f"{runtime}/{OURS}") if method != OURS else None
            ratio = f"{max(ours['kl'][text] / result['kl'][text] for text in texts):.2f}" if ours else ""
            kls = [f"{result['kl'][text]:.4f}" for text in texts]
            peers.append([_TITLES[runtime], method, f"{result['bytes'] / 1e6:.1f} MB", *kls, ratio])
        if method == OURS:
            kl = ", ".join(f"{result['runtime kl'][text] / result['saved kl'][text]:.2f}" for text in texts)
            sizes = f"{result['bytes'] / result['saved bytes']:.2f}"
            exports.append([_TITLES[runtime], kl, sizes, f"{result['speed']:.2f}", result["reply"]])
    missing = ", ".join(f"`{name}`" for name in FILES if name not in results)
    return "\n".join(
        [f"{markdown_table(each)}\n" for each in (peers, exports)]
        + [f"Not run: {missing}.\n"] * bool(missing)
    )


if __name__ == "__main__":
    with as_command():
        main()
