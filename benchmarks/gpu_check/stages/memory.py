"""The recipe's peak memory against what `hf-qat plan` says."""

import re
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_check.bench import CPU, Bench, Checks, Figure
from benchmarks.gpu_check.commands import hf_qat
from benchmarks.gpu_check.models import ROW_LENGTH, model_1_3b, random_tokens, train_file
from benchmarks.speed.measuring import peak_bytes

_BLOCKS = 4
"""All 24 would take minutes to calibrate."""


def peak(bench: Bench, mode: str) -> Checks:
    return {f"{_BLOCKS} blocks of 1.3B, {mode}": partial(_peak, bench, mode)}


def _peak(bench: Bench, mode: str) -> Iterator[Figure]:
    length, rows = (ROW_LENGTH, 8) if bench.is_tiny else (512, 32)
    flags = [
        f"--model_name_or_path={model_1_3b(bench, n_layer=_BLOCKS)}",
        f"--train_file={train_file(bench, random_tokens(bench, 2 * rows, length))}",
        *(f"--train_mode={mode}", f"--max_length={length}", f"--train_tokens={rows * length}"),
        *(["--use_cpu"] if bench.device == CPU else []),
    ]
    [planned] = map(float, re.findall(r"would use .* about ([\d.]+) GiB", hf_qat("plan", *flags)))
    if bench.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    hf_qat("train", *flags, "--output_dir", bench.new_folder())
    gibibytes = peak_bytes(bench.device) / 2**30
    yield Figure("Peak memory, GiB", gibibytes)
    yield Figure("Peak over the plan's", gibibytes / planned)
