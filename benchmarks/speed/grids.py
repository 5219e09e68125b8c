"""Each grid's training step and packed speed, on a block that is wide enough for all."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.speed.measuring import DEVICE, Figure, seconds_each
from hf_qat import QATConfig, load_packed
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.kernels.device import computing_in, fastest_dtype
from hf_qat.layers.trainable import trainable_layers

_SHAPE = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 4}
_PACKED_SHAPE = {
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
_VOCABULARY, _ROUNDS = 256, 9


def grid_figures(mode: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        config = LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=1, **_SHAPE)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        steps = {grid: _make_step(folder, grid, mode) for grid in ("int", *NAMED_GRIDS)}
    # The CPU time of one thread depends little on what else the machine runs.
    clock, threads = time.process_time if DEVICE.type == "cpu" else time.perf_counter, torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = seconds_each(steps, _ROUNDS, warm_up=2, clock=clock)
    torch.set_num_threads(threads)
    ratios = ", ".join(f"{grid} {seconds[grid] / seconds['int']:.2f}x" for grid in NAMED_GRIDS)
    yield Figure(f"A `{mode}` step in each grid against one in `int`", ratios)


def packed_figures() -> Iterator[Figure]:
    """Eight blocks of width 1,536, which no CPU's cache holds in bf16."""
    config = LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=8, **_PACKED_SHAPE)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        models = {"bf16": AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE)}
        for grid in "int", *NAMED_GRIDS:
            load_trainable(folder, QATConfig(grid=grid)).save_pretrained(f"{folder}/{grid}")
            models[grid] = load_packed(f"{folder}/{grid}", dtype=torch.bfloat16, device_map=DEVICE)
        for label, tokens in ("one token", 1), ("a prompt of 512", 512):
            ids = torch.randint(_VOCABULARY, (1, tokens), device=DEVICE)
            seconds = seconds_each({name: partial(model, ids) for name, model in models.items()}, 3)
            ratios = ", ".join(f"{name} {seconds['bf16'] / seconds[name]:.2f}x" for name in list(models)[1:])
            yield Figure(f"Each packed grid's speed against bf16, for {label}", ratios)


def _make_step(folder: str, grid: str, mode: str) -> Callable[[], None]:
    """Forward, backward and fused AdamW on 2 x 512 tokens."""
    model = load_trainable(folder, QATConfig(grid=grid, train_mode=mode)).to(DEVICE)
    ids = torch.randint(_VOCABULARY, (2, 512), device=DEVICE)
    for layer in trainable_layers(model).values():
        if layer.has_frozen_base:  # in one byte a weight, as calibration leaves it
            layer.calibrated = True
            layer.narrow_base()
    optimizer = torch.optim.AdamW(
        [p for p in model.train().parameters() if p.requires_grad], 1e-5, fused=True
    )

    def step() -> None:
        with computing_in(fastest_dtype(DEVICE), DEVICE):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
