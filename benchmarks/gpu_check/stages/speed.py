"""Times at the sizes of real models, in bf16."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu_check.bench import Bench, Checks, Figure
from benchmarks.gpu_check.models import block_of_8b, load_float, load_for_qat, model_1_3b, random_tokens
from benchmarks.speed.measuring import seconds_each
from hf_qat import calibrate, load_packed

_DECODED_TOKENS = 32


def step(bench: Bench) -> Checks:
    return {"1.3B, 8 x 512 tokens": partial(_step, bench)}


def block(bench: Bench) -> Checks:
    return {"a block of 8B, 32,768 tokens": partial(_block, bench)}


def decoding(bench: Bench) -> Checks:
    return {"1.3B, one row": partial(_decoding, bench)}


def _step(bench: Bench) -> Iterator[Figure]:
    source, tokens = model_1_3b(bench), _batch(bench, seed=0).to(bench.device)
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


def _block(bench: Bench) -> Iterator[Figure]:
    model = load_for_qat(block_of_8b(bench), bench.device)
    run = partial(calibrate, model, [_batch(bench, seed) for seed in range(8)])
    with bench.autocast("bf16"):
        seconds = seconds_each({"block": run}, rounds=1, warm_up=0)
    yield Figure("Calibration, seconds", seconds["block"])


def _decoding(bench: Bench) -> Iterator[Figure]:
    source, folder = model_1_3b(bench), bench.new_folder()
    load_for_qat(source, bench.device).save_pretrained(folder)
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
    yield Figure("Packed tokens a second", _DECODED_TOKENS / seconds["packed"])
    yield Figure("Packed speed over bf16's", seconds["bf16"] / seconds["packed"])


def _batch(bench: Bench, seed: int) -> Tensor:
    return random_tokens(bench, *((2, 32) if bench.is_tiny else (8, 512)), seed)
