"""Calibration on the device must gain as much as on the CPU in fp32."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import CPU, DTYPES, Bench, Checks, Figure, as_reference
from benchmarks.gpu_check.comparing import differing, gain_missed, kl, logits_of, relative_error, require_on
from benchmarks.gpu_check.models import load_float, load_for_qat, random_tokens, small_model
from hf_qat import calibrate
from hf_qat.calibration.activation_cache import ActivationCache, Room
from hf_qat.calibration.hessian import Gram

_SETTINGS: dict[str, dict[str, Any]] = {
    "llama": {},
    "gpt2": {"bits": 3, "symmetric": False, "embedding_bits": 4, "train_mode": "lora"},
    "mixtral": {"activations": "int8-static"},
}


def checks(bench: Bench) -> Checks:
    cases = [*(("llama", precision) for precision in DTYPES), ("gpt2", "bf16"), ("mixtral", "bf16")]
    return {
        **{", ".join(case): partial(_gain, bench, *case) for case in cases},
        "Hessian, bf16": partial(_hessian, bench),
        "streamed from the host": partial(_gain, bench, "gpt2", "bf16", is_streamed=True),
        "Hessian, TF32": partial(_under_tf32, bench),
        "hidden states off the device": partial(_spilling, bench),
    }


def _gain(bench: Bench, architecture: str, precision: str, is_streamed: bool = False) -> Iterator[Figure]:
    expected, start, reference = _reference(bench, architecture)
    home = CPU if is_streamed else bench.device
    model = load_for_qat(small_model(bench, architecture), home, **_SETTINGS[architecture])
    random_state = torch.cuda.get_rng_state if bench.device.type == "cuda" else torch.get_rng_state
    before = random_state()
    with bench.autocast(precision):
        calibrate(model, _rows(bench).split(8), device=bench.device)
    require_on(model, home)
    yield Figure("Bytes of the random state that change", differing(random_state(), before), 0)
    model.save_pretrained(folder := bench.new_folder())
    yield gain_missed(start, reference, kl(expected, logits_of(folder, _rows(bench))), 0.25)


@cache
def _reference(bench: Bench, architecture: str) -> tuple[Tensor, float, float]:
    """The float model's logits, and the KL from them before and after calibration."""
    source, rows, settings = small_model(bench, architecture), _rows(bench), _SETTINGS[architecture]
    with as_reference():
        expected = logits_of(load_float(source), rows)
        start = kl(expected, logits_of(load_for_qat(source, CPU, **{**settings, "activations": None}), rows))
        calibrate(model := load_for_qat(source, **settings), rows.split(8))
        return expected, start, kl(expected, logits_of(model, rows))


def _rows(bench: Bench) -> Tensor:
    return random_tokens(bench, 16 if bench.is_tiny else 48)


def _hessian(bench: Bench) -> Iterator[Figure]:
    """Wide enough for several bands. A product that was left rounded to bf16 would be off by 1.6e-3."""
    torch.manual_seed(0)
    rows = torch.randn(256, 300 if bench.is_tiny else 4400).bfloat16()
    gram = Gram(rows.shape[1], bench.device)
    with bench.autocast("bf16"):
        gram.add(rows.to(bench.device))
    yield Figure("Error", relative_error(gram.matrix(), rows.float().T @ rows.float()), 5e-4)


def _spilling(bench: Bench) -> Iterator[Figure]:
    """Two stay on the device, two go to the host and two to disk."""
    states = torch.randn(6, 4, 64, device=bench.device).bfloat16()
    kept = ActivationCache(states, Room(2 * states[0].nbytes, 2 * states[0].nbytes))
    read = torch.stack([kept[index] for index in range(len(states))])
    yield Figure("Values that differ", int((read != states).sum()), 0)


def _under_tf32(bench: Bench) -> Iterator[Figure]:
    """TF32 would be off by 3e-4."""
    rows, before = torch.randn(256, 300), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        (gram := Gram(rows.shape[1], bench.device)).add(rows.to(bench.device))
    finally:
        torch.set_float32_matmul_precision(before)
    yield Figure("Error", relative_error(gram.matrix(), rows.double().T @ rows.double()), 1e-5)
