"""How many tokens a run uses."""

import shutil
import time
from collections.abc import Callable

import torch
from transformers import PreTrainedModel, TrainingArguments

from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.data.cache import cache_root
from hf_qat.errors import QATError
from hf_qat.kernels.device import computing_in
from hf_qat.layers.summary import gibibytes
from hf_qat.log import logger
from hf_qat.recipe.memory import cache_bytes
from hf_qat.recipe.output import nearest_existing
from hf_qat.recipe.settings import RecipeOptions
from hf_qat.training.arguments import compute_dtype

_CPU_TOKENS = 24_576
_ACCELERATOR_TOKENS = 262_144
# What a run costs, in forward passes of the float model over one token. Fitted to SmolLM2-135M on a CPU.
_FIXED_COST = 150_000
_COST_PER_TOKEN = {"distill": 12.0, "finetune": 1.0}
_COST_PER_TOKEN_AND_EPOCH = 3.5


def training_tokens(
    options: RecipeOptions, arguments: TrainingArguments, row_length: int, load: Callable[[], PreTrainedModel]
) -> int | None:
    """None stands for all of the user's data. `load` gives the float model, should it have to be timed."""
    if options.max_minutes is None:
        return default_tokens(options, arguments)
    model = load()
    seconds = _seconds_per_token(model, arguments, row_length)
    guided = 0 < options.distill_weight < 1
    tokens = tokens_within(
        options.max_minutes, seconds, options.objective, arguments.num_train_epochs, row_length, guided
    )
    needed = cache_bytes(tokens, model.config.get_text_config().hidden_size)
    # The user's data may run out long before the time does.
    if not options.has_data and needed > (free := shutil.disk_usage(nearest_existing(cache_root())).free):
        raise QATError(
            f"--max_minutes {options.max_minutes:g} would fill a cache of {gibibytes(needed)}, on a disk "
            f"that has {gibibytes(free)}: lower it, or set HF_QAT_CACHE to a larger disk."
        )
    logger.info("--max_minutes allows about %d tokens. Repeat this run with --train_tokens.", tokens)
    return tokens


def default_tokens(options: RecipeOptions, arguments: TrainingArguments) -> int | None:
    if options.train_tokens is not None or options.objective == "finetune":
        return options.train_tokens
    return _CPU_TOKENS if arguments.device.type == "cpu" else _ACCELERATOR_TOKENS


def tokens_within(
    minutes: float,
    seconds_per_token: float,
    objective: str,
    epochs: float,
    row_length: int,
    guided: bool = False,
) -> int:
    """A fine-tune that is `guided` by a teacher runs that once over its data."""
    per_token = _COST_PER_TOKEN[objective] + guided + epochs * _COST_PER_TOKEN_AND_EPOCH
    rows = int((60 * minutes / seconds_per_token - _FIXED_COST) / per_token / row_length)
    if rows < 1:
        least = (_FIXED_COST + per_token * row_length) * seconds_per_token / 60
        raise QATError(
            f"--max_minutes {minutes:g} is too short on this device: allow {1.2 * least:.2g} or more."
        )
    return rows * row_length


def calibration_tokens(options: RecipeOptions, available: int) -> int:
    """A fine-tune moves the weights afterwards, so a longer calibration would be wasted on it."""
    return available if options.objective == "distill" else min(available, DEFAULT_TOKENS)


@torch.no_grad()
def _seconds_per_token(model: PreTrainedModel, arguments: TrainingArguments, row_length: int) -> float:
    rows = torch.randint(2, (arguments.per_device_train_batch_size, row_length), device=arguments.device)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with computing_in(compute_dtype(arguments), arguments.device):
            model(input_ids=rows, use_cache=False).logits[0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times) / rows.numel()
