"""The recorded results. Each is also kept beside its files, so that any checkout can go on from a cache."""

import json
from pathlib import Path
from typing import Any

from benchmarks.formats.cases import AUTO_ROUND, CASES, LLAMA_QUANTIZE, Case
from benchmarks.quality.cases import OURS
from hf_qat.errors import QATError
from hf_qat.serialization.atomic import atomic_file

RESULTS = Path(__file__).with_name("results.json")
Results = dict[Case, dict[str, Any]]


def cached(case: Case, cache: Path) -> Path:
    """The case's result in the cache. It is there only if the case's files are whole."""
    return case.folder(cache).with_suffix(".json")


def read_results(cache: Path) -> Results:
    recorded = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for case in CASES:
        if cached(case, cache).exists():
            recorded[case.name] = json.loads(cached(case, cache).read_text())
    return {case: recorded[case.name] for case in CASES if case.name in recorded}


def record(case: Case, result: dict[str, Any], cache: Path) -> None:
    _write(cached(case, cache), result)
    collect(cache)


def collect(cache: Path) -> None:
    _write(RESULTS, {case.name: result for case, result in read_results(cache).items()})


def size_limit(case: Case, results: Results) -> int | None:
    """For our GGUF file, the bytes of the smallest peer's file of the same type, or of its variant's."""
    if case.method != OURS or not case.is_gguf:
        return None
    methods = [case.variant] if case.variant else [LLAMA_QUANTIZE, AUTO_ROUND]
    peers = [(case.model, case.format, method) for method in methods]
    sizes = [r["bytes"] for each, r in results.items() if (each.model, each.format, each.method) in peers]
    if not sizes:
        raise QATError(f"{case.name} takes its size from a peer's file: measure a peer of that type first.")
    return min(sizes)


def rival(peer: Case, results: Results) -> Case | None:
    """Our case to set against a peer's: the same FP4 format, or our largest GGUF file that is no larger."""
    ours = [case for case in results if (case.model, case.method) == (peer.model, OURS)]
    if not peer.is_gguf:
        return next((case for case in ours if case.format == peer.format), None)
    fitting = [case for case in ours if case.is_gguf and results[case]["bytes"] <= results[peer]["bytes"]]
    return max(fitting, key=lambda case: results[case]["bytes"], default=None)


def _write(file: Path, content: dict[str, Any]) -> None:
    with atomic_file(file, "--cache") as draft:
        draft.write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")
