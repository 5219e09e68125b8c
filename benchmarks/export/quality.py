"""Scores a saved model's GGUF export, and llama-quantize's types, by llama.cpp's own KL tool."""

import argparse
import json
import re
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.export import llama_cpp as llama
from benchmarks.machine import describe_cpu
from hf_qat.export.gguf.file import export_gguf
from hf_qat.export.run import export
from hf_qat.export.saved import SavedModel
from hf_qat.formats.folder import require_manifest
from hf_qat.formats.manifest import Manifest
from hf_qat.layers.summary import megabytes
from hf_qat.loading.load import load_float
from hf_qat.recipe import as_command

PEERS = ("Q4_0", "Q4_K_M", "IQ4_NL")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export.quality", description=__doc__)
    parser.add_argument("model", help="a model that hf_qat saved, best with target='gguf'")
    parser.add_argument("--text", type=Path, required=True, help="a text file to score on")
    parser.add_argument("--calibration_text", type=Path, required=True, help="for the importance matrix")
    parser.add_argument("--reference", help="the float model; by default the saved model's ancestor")
    parser.add_argument("--chunks", type=int, default=16, help="to score, from the start of the text")
    parser.add_argument("--calibration_chunks", type=int, default=128)
    parser.add_argument("--length", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--repetitions", type=int, default=3, help="of each timing")
    arguments = parser.parse_args()
    if arguments.text.resolve() == arguments.calibration_text.resolve():
        parser.error("calibrate on another text than the one that is scored")
    reference = arguments.reference or require_manifest(arguments.model).base_model
    if reference is None:
        parser.error("the model does not name its ancestor: give --reference")
    with tempfile.TemporaryDirectory() as scratch:
        _compare(arguments, reference, Path(scratch))


def _compare(arguments: argparse.Namespace, reference: str, scratch: Path) -> None:
    files = {"hf_qat": scratch / "ours.gguf"}
    export(arguments.model, "gguf", files["hf_qat"])
    original, matrix = _float_gguf(reference, scratch), scratch / "imatrix.gguf"
    shape = ["-c", arguments.length, "-b", arguments.length, *llama.threads()]
    calibration = ["-f", arguments.calibration_text, "--chunks", arguments.calibration_chunks, "--no-ppl"]
    llama.run("imatrix", "-m", original, "-o", matrix, *calibration, *shape)
    for kind in PEERS:
        files[f"llama-quantize {kind}, importance matrix"] = file = scratch / f"{kind}.gguf"
        llama.run("quantize", "--imatrix", matrix, original, file, kind, llama.threads()[1])

    scoring = ["--kl-divergence-base", scratch / "logits", *shape]
    llama.run("perplexity", "-m", original, "-f", arguments.text, "--chunks", arguments.chunks, *scoring)
    print(f"{describe_cpu()}\n\n| File | Size | KL | Perplexity | Prompt, tokens/s | Reply, tokens/s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, file in files.items():
        log = llama.run("perplexity", "-m", file, "--kl-divergence", *scoring)
        kl, perplexity = (
            re.findall(rf"Mean\s+{label}\s*:\s*(\S+)", log)[0] for label in ("KLD", r"PPL\(Q\)")
        )
        timing = ["-p", arguments.length, "-n", 64, "-r", arguments.repetitions, "-o", "json"]
        runs = json.loads(llama.run("bench", "-m", file, *timing, *llama.threads()).partition("\0")[0])
        figures = [f"{float(kl):.4f}", f"{float(perplexity):.2f}", *(f"{run['avg_ts']:.0f}" for run in runs)]
        print(f"| {name} | {megabytes(file.stat().st_size)} | {' | '.join(figures)} |", flush=True)


def _float_gguf(name: str, scratch: Path) -> Path:
    """The float model goes through our writer too, as a model in which nothing is quantized."""
    folder, file = scratch / "float", scratch / "float.gguf"
    load_float(name).save_pretrained(folder, save_original_format=False)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    export_gguf(SavedModel(folder, Manifest("packed", {}, {}, {}, "float32", name)), file)
    return file


if __name__ == "__main__":
    with as_command():
        main()
