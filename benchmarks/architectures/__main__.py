"""`python -m benchmarks.architectures [MODEL_TYPE ...] [--resume]`: runs the sweep, and rewrites its page."""

import argparse
import gc
import io
import json
import sys
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from pathlib import Path

import torch
import transformers

from benchmarks.architectures.trial import (
    EXACT,
    FAILED,
    REFUSED,
    UNTRIED,
    Result,
    every_name,
    try_architecture,
)
from benchmarks.pages import DOCS, write_tables

_RECORD = Path(__file__).with_name("results.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="as the page names them; by default, all")
    parser.add_argument("--resume", action="store_true", help="skip those that are recorded as exact")
    options = parser.parse_args()
    if unknown := sorted(set(options.model_types) - set(every_name())):
        parser.error(f"{unknown[0]} is not one of the architectures in docs/architectures.md")
    gc.freeze()  # each collection would otherwise go through all that the libraries hold
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    results = _recorded()
    for name in options.model_types or every_name():
        if options.resume and name in results and results[name].outcome == EXACT:
            continue
        with (
            tempfile.TemporaryDirectory() as scratch,
            redirect_stdout(io.StringIO()) as quiet,
            redirect_stderr(quiet),
        ):
            results[name] = try_architecture(name, Path(scratch))
        print(name, results[name].outcome, results[name].detail, flush=True)
        lines = (f"{json.dumps(key)}: {json.dumps(asdict(results[key]))}" for key in sorted(results))
        body = ",\n".join(lines)
        _RECORD.write_text(f'{{"{transformers.__version__}": {{\n{body}\n}}}}\n', encoding="utf-8")
    write_tables(DOCS / "architectures.md", _tables(results))
    sys.exit(any(result.outcome == FAILED for result in results.values()))


def _recorded() -> dict[str, Result]:
    """The recorded results, unless they are from another version of transformers."""
    record = json.loads(_RECORD.read_text(encoding="utf-8")) if _RECORD.exists() else {}
    return {name: Result(**fields) for name, fields in record.get(transformers.__version__, {}).items()}


def _tables(results: dict[str, Result]) -> str:
    def having(outcome: str) -> dict[str, Result]:
        return {name: results[name] for name in sorted(results) if results[name].outcome == outcome}

    exact, tried = having(EXACT), len(results) - len(having(UNTRIED))
    lines = [
        f"With transformers {transformers.__version__}, {tried} of {len(results)} architectures have a tiny",
        f"float model that trains and reloads. **{len(exact)} of those ({len(exact) / max(1, tried):.1%})",
        f"round-trip exactly**, {len(having(REFUSED))} are refused and {len(having(FAILED))} fail.",
        "",
        "| Architecture | Result | Loading needs | Saved as layers | Also in float, or the error |",
        "|---|---|---|---|---|",
    ]
    for name, result in {**exact, **having(REFUSED), **having(FAILED)}.items():
        needs = "`import hf_qat`" if result.needs_import else "compressed-tensors" if name in exact else ""
        cells = f"`{name}`", result.outcome, needs, result.regrouped, result.detail.replace("|", "/")
        lines.append(f"| {' | '.join(cells)} |")
    untried = ", ".join(f"`{name}`" for name in having(UNTRIED))
    return "\n".join([*lines, "", f"Not tried, for lack of such a model: {untried or 'none'}.", ""])


if __name__ == "__main__":
    main()
