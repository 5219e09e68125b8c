"""The time of calibration and of the whole job on a CPU, against the first release and against AutoRound."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedModel

from benchmarks.quality.cases import SMOL, Case
from benchmarks.quality.runs import run_peer, training_rows
from benchmarks.quality.scoring import references_of
from benchmarks.speed.calibration import save_model
from benchmarks.speed.measuring import Figure, in_fresh_process, peak_bytes
from hf_qat import QATConfig, calibrate, load_packed
from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.cli import main
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.kernels.device import computing_in, fastest_dtype
from hf_qat.layers.summary import gibibytes

_ROOT = Path(__file__).parents[2]
_FIRST_RELEASE = "d79f717"
_LARGER = "HuggingFaceTB/SmolLM2-360M"
_CPU = torch.device("cpu")


def block_figures() -> Iterator[Figure]:
    with _first_release() as old, tempfile.TemporaryDirectory() as folder:
        save_model(folder, 1024, blocks=1)
        ratio = f"{_block_seconds(folder) / _block_seconds(folder, old):.2f}x"
    yield Figure("Time to calibrate a block of width 1,024, against the first release", ratio)


def width_figures() -> Iterator[Figure]:
    per_weight = {}
    for width in 576, 1024, 2048:
        with tempfile.TemporaryDirectory() as folder:
            save_model(folder, width, blocks=1)
            per_weight[width] = _block_seconds(folder) / width**2
    ratios = ", ".join(f"{per_weight[width] / per_weight[576]:.2f}x" for width in (1024, 2048))
    yield Figure("A block's time for each weight at widths of 1,024 and 2,048, against 576", ratios)


def rank_figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, 1024, blocks=1)
        ratio = f"{_block_seconds(folder, ranks=1) / _block_seconds(folder, ranks=2):.2f}x"
    yield Figure("Calibration's speed on two one-thread ranks, against one", ratio)


def default_run_figures(texts: tuple[str, ...]) -> Iterator[Figure]:
    seconds, kls = [], []
    with _first_release() as old:
        for code in _ROOT, old:
            with tempfile.TemporaryDirectory(dir=".") as scratch:
                output, start = Path(scratch, "out").resolve(), time.perf_counter()
                caches = dict.fromkeys(("HF_QAT_CACHE", "TORCHINDUCTOR_CACHE_DIR"), f"{output}-cache")
                flags = f"--model_name_or_path={SMOL}", f"--output_dir={output}", "--use_cpu"
                _python(code, str(code / "recipes" / "int4.py"), *flags, **caches)
                seconds.append(time.perf_counter() - start)
                kls.append(_kls(SMOL, load_packed(output, dtype=torch.float32), texts))
    ratio = f"{seconds[0] / seconds[1]:.2f}x ({seconds[0]:,.0f} s)"
    yield Figure("Time of `make run` from a cold cache, against the first release", ratio)
    yield Figure("Its KL", _listed(kls[0]))
    yield Figure("The first release's KL", _listed(kls[1]))


def peer_figures(texts: tuple[str, ...]) -> Iterator[Figure]:
    """We take more and more of AutoRound's tokens, until our KL is no higher on any text."""
    case = Case("AutoRound")
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(rows := training_rows(case, Path(scratch)), Path(scratch, "rows.pt"))
        peer = run_peer(case, Path(scratch))
    goal = _kls(SMOL, peer.model, texts)
    yield Figure("AutoRound's KL on SmolLM2-135M", f"{_listed(goal)} ({peer.seconds:,.0f} s)")
    for tokens in 4096, 6144, 8192, 16_384, rows.numel():
        start = time.perf_counter()
        model = load_trainable(SMOL, QATConfig(bits=case.bits, group_size=case.group_size))
        with computing_in(fastest_dtype(_CPU), _CPU):
            calibrate(model, rows.split(2), tokens, any_first_token=True)
        seconds, found = time.perf_counter() - start, _kls(SMOL, model, texts)
        print(f"{tokens:,} tokens, {seconds:.0f} s: {_listed(found)}", flush=True)
        if all(found[name] <= goal[name] for name in goal):
            break
    yield Figure(f"Ours from `calibrate` on {tokens:,} tokens", _listed(found))
    yield Figure("The time of that against AutoRound's", f"{seconds / peer.seconds:.2f}x")


def larger_model_figures(texts: tuple[str, ...]) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        seconds, peak = in_fresh_process(_default_run, _LARGER, scratch)
        kls = _kls(_LARGER, load_packed(Path(scratch, "out"), dtype=torch.float32), texts)
    yield Figure("The recipe's defaults on SmolLM2-360M", f"{seconds:,.0f} s, {gibibytes(peak)}")
    yield Figure("The KL of that model", _listed(kls))


def _default_run(name: str, scratch: str) -> tuple[float, int]:
    os.environ["HF_QAT_CACHE"], start = scratch, time.perf_counter()
    main(["train", f"--model_name_or_path={name}", f"--output_dir={scratch}/out", "--use_cpu"])
    return time.perf_counter() - start, peak_bytes(_CPU)


def _kls(name: str, model: PreTrainedModel, texts: tuple[str, ...]) -> dict[str, float]:
    references = references_of(name, texts, WINDOW_LENGTH, WINDOWS)
    return {label: reference.score(model)[0].kl for label, reference in references.items()}


def _listed(kls: dict[str, float]) -> str:
    return ", ".join(f"{name} {kl:.4f}" for name, kl in kls.items())


def _block_seconds(folder: str, code: Path = _ROOT, ranks: int | None = None) -> float:
    """With `ranks`, each has one thread."""
    script = str(Path(__file__).with_name("block_time.py")), folder, str(DEFAULT_TOKENS)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    return float(_python(code, *launcher, *script, **({"OMP_NUM_THREADS": "1"} if ranks else {})).split()[-1])


def _python(code: Path, *words: str, **variables: str) -> str:
    # Without a safe path, this folder's modules would hide others of their names.
    environment = {**os.environ, "PYTHONPATH": str(code), "PYTHONSAFEPATH": "1", **variables}
    return subprocess.check_output([sys.executable, *words], env=environment, text=True)


@contextmanager
def _first_release() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "--quiet", "--shared", _ROOT, folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", _FIRST_RELEASE], check=True)
        yield Path(folder)
