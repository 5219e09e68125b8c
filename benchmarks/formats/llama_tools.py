"""llama.cpp's importance matrix, KL and timing. What all cases of a model share is kept in its folder."""

import hashlib
import json
import re
import statistics
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.export import llama_cpp as llama
from benchmarks.quality.cases import OURS, Case
from benchmarks.quality.runs import training_rows
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS
from hf_qat.integrations.transformers.load import load_float
from hf_qat.serialization.atomic import atomic_file
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.reader import SavedModel
from hf_qat.targets.gguf.target import GGUF

_ROUNDS = 5


def version() -> str:
    return re.findall(r"version: (.*)", llama.run("perplexity", "--version"))[0]


def digest(text: Path) -> str:
    return hashlib.sha256(text.read_bytes()).hexdigest()[:12]


def float_file(model: str, folder: Path) -> Path:
    """The float model goes through our writer too, as a model in which nothing is quantized."""
    if not (file := folder / "float.gguf").exists():
        with atomic_file(file, "--cache") as draft:
            saved = draft.with_name("float")
            load_float(model).save_pretrained(saved, save_original_format=False)
            AutoTokenizer.from_pretrained(model).save_pretrained(saved)
            manifest = Manifest("packed", {}, {}, {}, "float32", model)
            GGUF().write(SavedModel(saved, manifest), draft, lambda _: "")
    return file


def importance_matrix(model: str, folder: Path) -> Path:
    """From the sequences that all methods calibrate on, which llama-imatrix takes only as text."""
    if not (file := folder / "imatrix.gguf").exists():
        with atomic_file(file, "--cache") as draft:
            rows, text = training_rows(Case(OURS, model), draft.parent), draft.with_name("rows.txt")
            decoded = AutoTokenizer.from_pretrained(model).decode(rows.flatten())
            text.write_bytes(decoded.encode())
            flags = ["-f", text, "-o", draft, "--parse-special", "--no-ppl", *_shape()]
            llama.run("imatrix", "-m", float_file(model, folder), *flags)
    return file


def require_enough_text(model: str, text: Path) -> None:
    found = len(AutoTokenizer.from_pretrained(model).encode(text.read_text(encoding="utf-8"), verbose=False))
    if found < (needed := WINDOWS * WINDOW_LENGTH):
        raise QATError(f"{text} has {found:,} tokens for {model}: give a text of at least {needed:,}.")


def score(file: Path, model: str, text: Path, folder: Path) -> dict[str, float]:
    """llama.cpp scores the second half of each chunk, and takes the chunks from the start of the text."""
    if not (base := folder / f"{digest(text)}.logits").exists():
        with atomic_file(base, "--cache") as draft:
            flags = ["-f", text, "--chunks", WINDOWS, "--kl-divergence-base", draft, *_shape()]
            llama.run("perplexity", "-m", float_file(model, folder), *flags)
    log = llama.run("perplexity", "-m", file, "--kl-divergence", "--kl-divergence-base", base, *_shape())
    found = re.search(r"Mean PPL\(Q\)\s*:\s*(\S+).*Mean\s+KLD:\s*(\S+)\s+±\s+(\S+)", log, re.DOTALL)
    if found is None:  # it exits with 0 after most errors
        raise RuntimeError(f"llama-perplexity gave no KL for {file}:\n{log[-3000:]}")
    return dict(zip(("perplexity", "kl", "kl_error"), map(float, found.groups()), strict=True))


def speed_ratios(ours: Path, peer: Path) -> dict[str, float]:
    """Our tokens a second over the peer's: the median of several rounds, in each of which both files run."""
    flags = ["-p", WINDOW_LENGTH, "-n", 64, "-r", 1, "-o", "json", *llama.threads()]
    printed = llama.run("bench", *["-m", ours, "-m", peer] * _ROUNDS, *flags).partition("\0")[0]
    runs, ratios = json.loads(printed), {}
    for task, count in (("prompt", "n_prompt"), ("reply", "n_gen")):
        speeds = [run["avg_ts"] for run in runs if run[count]]
        ratios[task] = statistics.median(a / b for a, b in zip(speeds[::2], speeds[1::2], strict=True))
    return ratios


def _shape() -> list[object]:
    return ["-c", WINDOW_LENGTH, "-b", WINDOW_LENGTH, "--no-escape", *llama.threads()]
