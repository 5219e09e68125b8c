"""Times at the sizes of real models, in bf16."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu_check.bench import Bench, Checks, Figure
from benchmarks.gpu_check.models import load_float, load_for_qat, of_shape, random_tokens
from benchmarks.speed.measuring import seconds_each
from hf_qat import calibrate, load_packed
from hf_qat.calibration.calibrate import default_steps

_DECODED_TOKENS = 32


def step(bench: Bench) -> Checks:
    return {"1.3B, 8 x 512 tokens": partial(_step, bench)}


def block(bench: Bench) -> Checks:
    return {
        f"a block of {shape}, 262,144 tokens": partial(_block, bench, shape) for shape in ("8B", "30B-A3B")
    }


def decoding(bench: Bench) -> Checks:
    cases = [
        ("1.3B", None, "int"),
        ("8B", 4, "int"),
        ("8B", 4, "q4_k"),
        ("8B", 4, "nvfp4"),
        ("30B-A3B", 2, "int"),
    ]
    return {
        f"{f'{blocks} blocks of ' * bool(blocks)}{shape}, {grid}": partial(
            _decoding, bench, shape, blocks, grid
        )
        for shape, blocks, grid in (cases[-1:] if bench.is_tiny else cases)
    }


def _step(bench: Bench) -> Iterator[Figure]:
    source, tokens = of_shape(bench, "1.3B"), _batch(bench, seed=0).to(bench.device)
    models = {"float": load_float(source, bench.device), "QAT": load_for_qat(source, bench.device)}
    steps = {name: _make_step(bench, model.train(), tokens) for name, model in models.items()}
    seconds = seconds_each(steps, rounds=5, warm_up=2)
    yield Figure("A float step, seconds", seconds["float"])
    yield Figure("A QAT step over a float step", seconds["QAT"] / seconds["float"])


def _make_step(bench: Bench, model: PreTrainedModel, tokens: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)

    def run() -> None:
        with bench.autocast("bf16"):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():
            raise ValueError("The loss is not finite.")

    return run


def _block(bench: Bench, shape: str) -> Iterator[Figure]:
    """The second of two blocks, for which the kernels are built already."""
    model, ends = load_for_qat(of_shape(bench, shape, 2, vocab_size=4096), bench.device), []
    batches = [_batch(bench, seed) for seed in range(2 if bench.is_tiny else 64)]
    steps = [*default_steps(), lambda _: ends.append(time.perf_counter())]
    ends.append(time.perf_counter())
    with bench.autocast("bf16"):
        calibrate(model, batches, 262_144, steps=steps)
    yield Figure("Calibration, seconds", ends[-1] - ends[-2])


def _decoding(bench: Bench, shape: str, blocks: int | None, grid: str) -> Iterator[Figure]:
    source, folder = _source(bench, shape, blocks), bench.new_folder()
    load_for_qat(source, bench.device, grid=grid).save_pretrained(folder, model_card=False)
    models = {
        "packed": load_packed(folder, dtype=torch.bfloat16, device_map=bench.device),
        "bf16": load_float(source, bench.device, torch.bfloat16),
    }
    first = torch.ones(1, 1, dtype=torch.long, device=bench.device)
    options = {"min_new_tokens": _DECODED_TOKENS, "max_new_tokens": _DECODED_TOKENS, "pad_token_id": 0}
    runs = {
        name: partial(model.generate, first, attention_mask=first, do_sample=False, **options)
        for name, model in models.items()
    }
    seconds = seconds_each(runs, rounds=3)
    yield Figure("Decoding's speed over bf16's", seconds["bf16"] / seconds["packed"])
    prompt = _batch(bench, seed=0)[:4].to(bench.device)
    with torch.no_grad():
        runs = {name: partial(model, prompt, logits_to_keep=1) for name, model in models.items()}
        seconds = seconds_each(runs, rounds=5)
    yield Figure("The speed of 4 x 512 prompt tokens over bf16's", seconds["bf16"] / seconds["packed"])


@cache
def _source(bench: Bench, shape: str, blocks: int | None) -> Path:
    return of_shape(bench, shape, blocks, **{"vocab_size": 4096} if blocks else {})


def _batch(bench: Bench, seed: int) -> Tensor:
    return random_tokens(bench, *((2, 32) if bench.is_tiny else (8, 512)), seed)
