"""Scores a saved model's GGUF export, and llama-quantize's types, by llama.cpp's own KL tool."""

import argparse
import hashlib
import json
import re
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.export import llama_cpp as llama
from benchmarks.machine import describe_cpu
from hf_qat.integrations.transformers.load import load_float
from hf_qat.layers.summary import megabytes
from hf_qat.recipe import as_command
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.source import Source
from hf_qat.targets.gguf.target import GGUF
from hf_qat.targets.table import export

PEERS = ("Q4_0", "Q4_K_M", "IQ4_NL")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export.quality", description=__doc__)
    parser.add_argument("model", help="a model that hf_qat saved, best with target='gguf'")
    parser.add_argument("--text", type=Path, required=True, help="a text file to score on")
    parser.add_argument("--calibration_text", type=Path, required=True, help="for the importance matrix")
    parser.add_argument("--reference", help="the float model; by default the saved model's ancestor")
    parser.add_argument("--chunks", type=int, default=12, help="to score, from the start of the text")
    parser.add_argument("--calibration_chunks", type=int, default=32)
    parser.add_argument("--length", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--repetitions", type=int, default=3, help="of each timing")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peers' files and scores")
    arguments = parser.parse_args()
    if arguments.text.resolve() == arguments.calibration_text.resolve():
        parser.error("calibrate on another text than the one that is scored")
    reference = arguments.reference or Source.open(arguments.model).require_manifest().base_model
    if reference is None:
        parser.error("the model does not name its ancestor: give --reference")
    with tempfile.TemporaryDirectory() as scratch:
        export(arguments.model, "gguf", ours := Path(scratch, "ours.gguf"))
        folder = (arguments.cache or Path(scratch)) / _key(arguments, reference)
        if not (record := folder / "scores.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(_score_peers(arguments, reference, folder)))
        rows = [("hf_qat", ours, _score(arguments, ours, folder))]
        for kind, scores in json.loads(record.read_text()).items():
            rows.append((f"llama-quantize {kind}", folder / f"{kind}.gguf", scores))

        print(f"{describe_cpu()}\n\n| File | Size | KL | Perplexity | Prompt, tokens/s | Reply, tokens/s |")
        print("|---|--:|--:|--:|--:|--:|")
        for name, file, scores in rows:
            cells = [name, megabytes(file.stat().st_size), *scores, *_speeds(file, arguments.repetitions)]
            print(f"| {' | '.join(cells)} |", flush=True)


def _key(arguments: argparse.Namespace, reference: str) -> str:
    """Names all that the peers' scores depend on, but for llama.cpp's version."""
    sizes = f"{reference} {arguments.chunks} {arguments.calibration_chunks} {arguments.length}"
    texts = arguments.text.read_bytes() + arguments.calibration_text.read_bytes()
    return hashlib.sha256(sizes.encode() + texts).hexdigest()[:16]


def _score_peers(arguments: argparse.Namespace, reference: str, folder: Path) -> dict[str, list[str]]:
    original, matrix = _float_gguf(reference, folder), folder / "imatrix.gguf"
    calibration = ["-f", arguments.calibration_text, "--chunks", arguments.calibration_chunks, "--no-ppl"]
    llama.run("imatrix", "-m", original, "-o", matrix, *calibration, *_shape(arguments))
    scoring = ["-f", arguments.text, "--chunks", arguments.chunks, "--kl-divergence-base", folder / "logits"]
    llama.run("perplexity", "-m", original, *scoring, *_shape(arguments))
    for kind in PEERS:
        llama.run(
            "quantize", "--imatrix", matrix, original, folder / f"{kind}.gguf", kind, llama.threads()[1]
        )
    return {kind: _score(arguments, folder / f"{kind}.gguf", folder) for kind in PEERS}


def _score(arguments: argparse.Namespace, file: Path, folder: Path) -> list[str]:
    """The KL with its standard error, and the perplexity."""
    flags = ["--kl-divergence", "--kl-divergence-base", folder / "logits", *_shape(arguments)]
    log = llama.run("perplexity", "-m", file, *flags)
    kl, error = map(float, re.findall(r"Mean\s+KLD\s*:\s*(\S+)\s+±\s+(\S+)", log)[0])
    perplexity = float(re.findall(r"Mean PPL\(Q\)\s*:\s*(\S+)", log)[0])
    return [f"{kl:.4f} ± {error:.4f}", f"{perplexity:.2f}"]


def _speeds(file: Path, repetitions: int) -> list[str]:
    flags = ["-p", 128, "-n", 16, "-r", repetitions, "-o", "json", *llama.threads()]
    runs = json.loads(llama.run("bench", "-m", file, *flags).partition("\0")[0])
    return [f"{run['avg_ts']:.1f}" for run in runs]


def _shape(arguments: argparse.Namespace) -> list[object]:
    return ["-c", arguments.length, "-b", arguments.length, *llama.threads()]


def _float_gguf(name: str, scratch: Path) -> Path:
    """The float model goes through our writer too, as a model in which nothing is quantized."""
    folder, file = scratch / "float", scratch / "float.gguf"
    load_float(name).save_pretrained(folder, save_original_format=False)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    GGUF().write(SavedModel(folder, Manifest("packed", {}, {}, {}, "float32", name)), file, lambda _: "")
    return file


if __name__ == "__main__":
    with as_command():
        main()
