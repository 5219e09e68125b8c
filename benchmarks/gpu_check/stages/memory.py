"""The recipe at the shapes of real models: its time, and its peak memory against the plan's."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.gpu_check.bench import CPU, Bench, Checks, Figure
from benchmarks.gpu_check.models import ROW_LENGTH, of_shape, random_tokens, train_file
from benchmarks.speed.measuring import peak_bytes
from hf_qat.kernels.device import RUNTIME_BYTES
from hf_qat.recipe import Job, parse_settings
from hf_qat.recipe.memory import MemoryPlan

_TOLERANCE = 0.15


def peak(bench: Bench, shape: str, blocks: str, mode: str) -> Checks:
    """A few blocks on a few tokens, so that no cache fills the spare memory."""
    run = partial(_recipe, bench, shape, int(blocks), 16_384, f"--train_mode={mode}")
    return {f"{blocks} blocks of {shape}, {mode}": run}


def whole(bench: Bench) -> Checks:
    flags = "--device_memory=24GiB", "--save_strategy=no"
    return {"8B in 24 GiB, 262,144 tokens": partial(_recipe, bench, "8B", None, 262_144, *flags)}


def _recipe(bench: Bench, shape: str, blocks: int | None, tokens: int, *flags: str) -> Iterator[Figure]:
    length, rows = (ROW_LENGTH, 8) if bench.is_tiny else (512, tokens // 512)
    words = [
        f"--model_name_or_path={of_shape(bench, shape, blocks)}",
        f"--train_file={train_file(bench, random_tokens(bench, 2 * rows, length))}",
        f"--output_dir={bench.new_folder()}",
        *(f"--max_length={length}", f"--train_tokens={rows * length}", *flags),
        *(["--use_cpu"] if bench.device == CPU else []),
    ]
    if bench.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start, seconds = time.perf_counter(), {}

    def timed(name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        begun, result = time.perf_counter(), step(*arguments)
        seconds[name] = time.perf_counter() - begun
        return result

    with Job(parse_settings(words)) as job:
        context = job.context
        planned = MemoryPlan(job.settings, context.model.skeleton, data=context.corpus.prepared.training)  # type: ignore[union-attr]
        estimate = max(planned.footprint.phases(context.setup, context.streaming).values())
        training, held_out = timed("Loading and running the teacher", job.prepare_data)
        model = timed("Loading, saving and scoring round-to-nearest", job.load_model)
        timed("Calibrating, saving and scoring", job.calibrate, model, training)
        timed("Training, saving and scoring", job.train, model, training, held_out)
        job.finish()
    if blocks is None:
        yield from (Figure(f"{name}, seconds", each) for name, each in seconds.items())
        yield Figure("The whole recipe, seconds", time.perf_counter() - start)
        yield Figure("Peak of reserved memory, GiB", peak_bytes(bench.device) / 2**30)
        return
    used = peak_bytes(CPU) if bench.device == CPU else torch.cuda.max_memory_allocated() + RUNTIME_BYTES
    yield Figure("Peak memory, GiB", used / 2**30)
    yield Figure("The plan's estimate, GiB", estimate / 2**30)
    yield Figure("Error of the estimate", abs(estimate / used - 1), None if bench.is_tiny else _TOLERANCE)
