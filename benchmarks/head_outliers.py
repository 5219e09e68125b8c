"""What a quantized head costs GPT-2 in llama.cpp, with and without silencing the outliers before it.

python -m benchmarks.head_outliers --text valid.txt

The blocks stay in float. llama.cpp's programs must be on the PATH.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.export import llama_cpp
from hf_qat import QATConfig, calibrate
from hf_qat.targets.table import export

_MODEL = "openai-community/gpt2"
_OWN_TEXT = Path(__file__).parent / "quality" / "rows" / "gpt2.npy"


def measure(grid: str, silences: bool, text: Path, scratch: Path) -> tuple[float, float]:
    """The KL from the float model, in transformers and in llama.cpp's integer kernels."""
    config = QATConfig(
        embedding_bits=8, modules_to_not_convert=["h", "wpe"], overrides={"wte": {"grid": grid}}
    )
    model = AutoModelForCausalLM.from_pretrained(_MODEL, quantization_config=config)
    rows = torch.from_numpy(np.load(_OWN_TEXT).astype(np.int64))
    with nullcontext() if silences else patch("hf_qat.calibration.calibrate.silence_head_outliers"):
        calibrate(model, rows.split(1), max_tokens=2048)
    model.save_pretrained(scratch / "saved")
    export(scratch / "saved", "gguf", file := scratch / "model.gguf")
    ids, found = llama_cpp.predictions(file, text, length=128, chunks=4)
    expected = llama_cpp.own_predictions(AutoModelForCausalLM.from_pretrained(_MODEL), ids)
    return llama_cpp.kl(expected, llama_cpp.own_predictions(model, ids)), llama_cpp.kl(expected, found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--grids", nargs="+", default=["q5_0", "q6_k"])
    options = parser.parse_args()
    print("| Head | Outliers | KL, transformers | KL, llama.cpp |\n|---|---|--:|--:|")
    for grid in options.grids:
        for silences in (False, True):
            with tempfile.TemporaryDirectory() as scratch:
                ours, theirs = measure(grid, silences, options.text, Path(scratch))
            print(f"| {grid.upper()} | {'silenced' if silences else 'kept'} | {ours:.4f} | {theirs:.4f} |")


if __name__ == "__main__":
    main()
