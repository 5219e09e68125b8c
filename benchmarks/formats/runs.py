"""Makes one case's file, and scores it."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.export import llama_cpp as llama
from benchmarks.formats import llama_tools
from benchmarks.formats.cases import FP4_GROUP_SIZES, FP4_LEVELS, LLAMA_QUANTIZE, Case
from benchmarks.machine import describe_cpu
from benchmarks.quality import cases as quality
from benchmarks.quality.runs import load_peer, start_peer, training_rows
from benchmarks.quality.scoring import references_of
from benchmarks.quality.text import shared_text
from hf_qat import load_packed
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS
from hf_qat.serialization.folder import weight_bytes

GGUF_NAME = "model.gguf"
_RECIPE = Path(__file__).parents[2] / "recipes" / "int4.py"


def make(case: Case, cache: Path, max_size: int | None) -> dict[str, Any]:
    """Quantizes from the start, and returns the case's result without scores."""
    folder, shared = case.folder(cache), cache / case.model_name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    settings = case.settings | ({"max_size": max_size} if max_size else {})
    if case.method == LLAMA_QUANTIZE:
        llama_tools.importance_matrix(case.model, shared)  # it serves every type, so it is not timed
    start = _seconds_of_children()
    if case.method == LLAMA_QUANTIZE:
        versions = _llama_quantize(case, folder, shared)
    else:
        versions = _ours(case, settings, folder) if case.method == quality.OURS else _peer(case, folder)
    result = {"settings": settings, "versions": versions, "machine": describe_cpu(), "scores": {}}
    result["cpu_seconds"] = round(_seconds_of_children() - start)
    if case.is_gguf or case.method == quality.OURS:  # a peer's FP4 values come back in float
        result["bytes"] = (folder / GGUF_NAME).stat().st_size if case.is_gguf else weight_bytes(folder)
    return result


def score(case: Case, cache: Path, text: Path) -> dict[str, Any]:
    folder, origin = case.folder(cache), {"text": llama_tools.digest(text)}
    if case.is_gguf:
        scores = llama_tools.score(folder / GGUF_NAME, case.model, text, cache / case.model_name)
        return {**scores, **origin, "llama.cpp": llama_tools.version()}
    if case.method == quality.OURS:
        model = load_packed(folder, dtype=torch.float32)
    else:
        model = load_peer(case.model, folder, FP4_GROUP_SIZES[case.format], FP4_LEVELS)
    (reference,) = references_of(case.model, (f"text={text}",), WINDOW_LENGTH, WINDOWS).values()
    return {**reference.score(model)[0].means(), **origin}


def _seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _llama_quantize(case: Case, folder: Path, shared: Path) -> dict[str, str]:
    flags = [word for name, value in case.settings.items() for word in (f"--{name}", value)]
    flags += ["--imatrix", llama_tools.importance_matrix(case.model, shared)]
    files = llama_tools.float_file(case.model, shared), folder / GGUF_NAME
    llama.run("quantize", *flags, *files, case.format, torch.get_num_threads())
    return {"llama.cpp": llama_tools.version()}


def _peer(case: Case, folder: Path) -> dict[str, str]:
    torch.save(training_rows(quality.Case(case.method, case.model), folder), folder / "rows.pt")
    versions = start_peer(case.method, case.model, case.settings, folder)["versions"]
    if case.is_gguf:
        (file,) = folder.rglob("*.gguf")
        file.replace(folder / GGUF_NAME)
    return versions


def _ours(case: Case, settings: dict[str, Any], folder: Path) -> dict[str, str]:
    """The recipe from a cold cache, so that its time includes the teacher's."""
    with tempfile.TemporaryDirectory() as scratch:
        text = shared_text(quality.Case(case.method, case.model), Path(scratch))
        flags = {"model_name_or_path": case.model, "train_file": text, "output_dir": folder, **settings}
        command = [sys.executable, str(_RECIPE), "--use_cpu", *(f"--{k}={v}" for k, v in flags.items())]
        subprocess.run(command, check=True, env={**os.environ, "HF_QAT_CACHE": f"{scratch}/cache"})
    return {package: version(package) for package in ("hf_qat", "torch", "transformers")}
