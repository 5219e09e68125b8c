"""Several processes: their speed against one, and what each holds at the 1.3B shape."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks.quality.cases import SMOL
from benchmarks.speed.large import float_folder, random_rows
from benchmarks.speed.measuring import Figure, peak_bytes
from hf_qat import load_packed, ranks
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.summary import gibibytes
from hf_qat.recipe import Job, parse_settings
from hf_qat.training.parallel.placement import local

_LAYOUTS = {"fsdp": (2, "--fsdp=true"), "2x2": (4, "--pipeline_stages=2")}
_TIMED_STEPS = 7
"""The last ones. The first three compile, and data parallelism rebuilds its buckets in them."""


def speedup_figures() -> Iterator[Figure]:
    flags = [f"--model_name_or_path={SMOL}", "--train_tokens=4096", "--max_steps=10"]
    one, two = (_launch(processes, flags)[0]["step_seconds"] for processes in (1, 2))
    yield Figure("Tokens a second of two one-thread ranks against one", f"{2 * one / two:.2f}x")


def large_figures(layout: str) -> Iterator[Figure]:
    """Short rows and no calibration: neither changes what a rank holds in training."""
    processes, flag = _LAYOUTS[layout]
    flags = [f"--model_name_or_path={float_folder()}", "--embedding_bits=4", "--train_mode=scales", flag]
    batches = ["--per_device_train_batch_size=1", "--gradient_accumulation_steps=2", "--max_steps=2"]
    results = _launch(processes, [*flags, "--max_length=16", "--train_tokens=64", *batches])
    share, peak = (max(result[key] for result in results) for key in ("share", "peak"))
    yield Figure(
        f"1.3B, `scales`, {layout}: a rank's parameters and optimizer state against one process's",
        f"{share:.2f}x",
    )
    yield Figure("That rank's peak, from loading to scoring the saved model", gibibytes(int(peak)))


def _launch(processes: int, flags: list[str]) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        data = random_rows(scratch)
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        command = [*launcher, "-m", __name__, f"--output_dir={scratch}/out", f"--train_file={data}", *flags]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_QAT_CACHE": scratch}
        subprocess.run([sys.executable, *command], check=True, env=environment)
        return json.loads(Path(scratch, "out", "figures.json").read_text())


class _Gauge(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self.times.append(time.perf_counter())
        parameters = list(context["model"].parameters())
        moments = [each for entry in context["optimizer"].state.values() for each in entry.values()]
        held = sum(local(each).nbytes for each in (*parameters, *moments) if not is_placeholder(local(each)))
        # One process holds each parameter, and two moments for those that learn.
        self.share = held / sum(
            each.numel() * each.element_size() * (1 + 2 * each.requires_grad) for each in parameters
        )


def _main() -> None:
    gauge, settings = _Gauge(), parse_settings()
    with Job(settings) as job:
        rows = job.prepare_data()
        job.train(job.load_model(), *rows, callbacks=[gauge])
        times = gauge.times[-_TIMED_STEPS - 1 :]
        seconds = statistics.median(later - earlier for earlier, later in pairwise(times))
        figures = ranks.gathered({"step_seconds": seconds, "share": gauge.share, "peak": peak_bytes()})
    if ranks.is_first():
        output = Path(settings.training["output_dir"])
        (output / "figures.json").write_text(json.dumps(figures))
        [saved] = output.glob(".unfinished/stages/*")
        if not load_packed(saved)(torch.tensor([[1, 2]])).logits.isfinite().all():
            raise RuntimeError("The saved model does not run.")


if __name__ == "__main__":
    _main()
