"""The values that the recipe's numeric flags can take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_qat.errors import QATError


class _Bounds(NamedTuple):
    least: float
    most: float
    advice: str


def _between(least: float, most: float) -> _Bounds:
    return _Bounds(least, most, f"a number from {least:,} to {most:,}")


def _positive(most: float) -> _Bounds:
    return _Bounds(math.ulp(0), most, f"a positive number up to {most:,}")


_COUNT = 10**9
_RATE = 1e30
"""A ruinous rate only loses the training, but Adam's step has to fit in fp32."""
_BETA = _Bounds(0, math.nextafter(1, 0), "a number from 0 to below 1")
_SEED = _between(0, 2**32 - 1)
_BOUNDS = {
    "seed": _SEED,
    "data_seed": _SEED,
    "train_tokens": _positive(10**15),
    "max_minutes": _positive(365 * 24 * 60),
    "max_length": _between(2, _COUNT),
    "distill_weight": _between(0, 1),
    **dict.fromkeys(("max_eval_samples", "max_new_tokens", "task_limit"), _positive(_COUNT)),
    "num_train_epochs": _positive(10**6),
    "max_steps": _positive(_COUNT),
    "per_device_train_batch_size": _positive(10**6),
    "per_device_eval_batch_size": _positive(10**6),
    "gradient_accumulation_steps": _positive(10**6),
    "eval_accumulation_steps": _positive(_COUNT),
    "learning_rate": _Bounds(math.ulp(0), _RATE, f"a positive number up to {_RATE:g}"),
    "scale_learning_rate": _Bounds(0, _RATE, f"zero or a positive number up to {_RATE:g}"),
    "adam_beta1": _BETA,
    "adam_beta2": _BETA,
    "adam_epsilon": _between(1e-30, 1),  # less is zero in fp32, and a weight without a gradient gets 0 / 0
    "max_grad_norm": _Bounds(0, math.inf, "a positive number, or 0 for no clipping"),
    "label_smoothing_factor": _between(0, 1),
    "dataloader_num_workers": _between(0, 256),
    "dataloader_prefetch_factor": _positive(1024),
    "ddp_bucket_cap_mb": _positive(10**6),
    "ddp_timeout": _positive(_COUNT),
    **dict.fromkeys(("warmup_steps", "weight_decay", "neftune_noise_alpha"), _between(0, _COUNT)),
    **dict.fromkeys(("logging_steps", "eval_steps", "eval_delay"), _between(0, 10**15)),
    **dict.fromkeys(("save_steps", "save_total_limit"), _between(0, 10**15)),
}


def check_bounds(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in _BOUNDS or value is None or (name, value) == ("max_steps", -1):  # Trainer's "unset"
            continue
        least, most, advice = _BOUNDS[name]
        if not least <= value <= most:
            raise QATError(f"--{name} {value} cannot work: use {advice}.")
