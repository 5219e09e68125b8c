"""Makes each method's export of one model, from the same tokens."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants

from benchmarks.quality.cases import INSTRUCT, OURS, Case
from benchmarks.quality.runs import training_rows
from benchmarks.quality.text import shared_text

MODEL, TOKENS = INSTRUCT, 16_384
_CASE = Case(OURS, MODEL, tokens=TOKENS)
_HELD_OUT_ROWS = 2
_BUILDER_OPTIONS = {
    "default": [],
    "k_quant": ["algo_config=k_quant"],
    "k_quant_mixed": ["algo_config=k_quant_mixed"],
}
_MLX_METHODS = {"round-to-nearest": "round_to_nearest", "GPTQ": "gptq", "DWQ": "dwq"}
FILES = [
    *(f"mlx/{method}" for method in (*_MLX_METHODS, OURS)),
    *(f"onnx/{method}" for method in (*_BUILDER_OPTIONS, OURS)),
    f"libtorch/{OURS}",
]
"""The first of a runtime is its own INT4 file, which ours must keep up with."""
_RUNS = {"mlx": ["mlx", "libtorch"], "libtorch": ["mlx", "libtorch"], "onnx": ["onnx"]}


def saved_folder(runtime: str, cache: Path) -> Path:
    """The output of the recipe that made our export for a runtime."""
    return cache / "+".join(_RUNS[runtime])


def folder_of(name: str, cache: Path) -> Path:
    runtime, method = name.split("/")
    return saved_folder(runtime, cache) / runtime if method == OURS else cache / name


def make(name: str, cache: Path) -> dict[str, Any]:
    """Returns the settings that it chose."""
    (runtime, method), folder = name.split("/"), folder_of(name, cache)
    with tempfile.TemporaryDirectory() as scratch:
        if method == OURS and folder.exists():  # one run may serve two runtimes
            return {}
        if method == OURS:
            flags = ["--model_name_or_path", MODEL, "--train_file", shared_text(_CASE, Path(scratch))]
            flags += [
                "--train_tokens",
                str(TOKENS),
                "--output_dir",
                folder.parent,
                "--target",
                *_RUNS[runtime],
            ]
            _python(Path(__file__).parents[2] / "recipes" / "int4.py", "--use_cpu", *flags)
            return {}
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        if runtime == "onnx":
            flags = ["-m", MODEL, "-o", folder, "-p", "int4", "-e", "cpu", "-c", constants.HF_HUB_CACHE]
            options = ["hf_token=false", *_BUILDER_OPTIONS[method]]
            _python("-m", "onnxruntime_genai.models.builder", *flags, "--extra_options", *options)
            return {}
        from benchmarks.runtimes import mlx_peers

        rows = training_rows(_CASE, Path(scratch)).numpy()
        used = set(map(tuple, rows))
        every = training_rows(Case(OURS, MODEL), Path(scratch)).numpy()
        held_out = np.stack([row for row in every if tuple(row) not in used][:_HELD_OUT_ROWS])
        return getattr(mlx_peers, _MLX_METHODS[method])(MODEL, folder, rows, held_out)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("model*"))


def _python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True)
