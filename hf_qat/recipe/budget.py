"""A run's budget of tokens: how large it is, how it is split, and whether any of it goes to training."""

import shutil
import time
from bisect import bisect_right
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel, TrainingArguments

from hf_qat import ranks
from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.calibration.reconstruction import default_passes
from hf_qat.errors import QATError
from hf_qat.grids.grid import Grid
from hf_qat.integrations.transformers.language_model import LanguageModel
from hf_qat.integrations.transformers.offloaded import load_teacher
from hf_qat.kernels.device import computing_in
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import gibibytes
from hf_qat.log import logger
from hf_qat.recipe.settings import RecipeOptions, Settings
from hf_qat.serialization.atomic import nearest_existing
from hf_qat.serialization.cache import cache_root
from hf_qat.serialization.source import Source
from hf_qat.training.arguments import compute_dtype
from hf_qat.training.parallel.layout import ONE_PROCESS, ProcessLayout

_CPU_TOKENS = 24_576
_ACCELERATOR_TOKENS = 262_144
_ENOUGH_FOR_CALIBRATION = 262_144
"""Up to here a token is worth more in calibration than in training."""
# What a run costs, in forward passes of the float model over one token. Fitted to SmolLM2-135M on a CPU.
_FIXED_COST = 110_000
_WRITING_COST, _CALIBRATION_COST, _RECONSTRUCTION_COST, _EPOCH_COST = 2.0, 5.0, 3.0, 3.5
_OWN_BUDGET = {"train_tokens", "calibration_tokens", "max_minutes", "train_file", "dataset_name"}
_OWN_BUDGET |= {"max_size", "teacher"}
_OF_TRAINING = {"train_mode", "lora_rank", "scale_learning_rate", "cache_teacher"}
_NOT_OF_TRAINING = (
    "output_dir",
    "seed",
    "data_seed",
    "use_cpu",
    "bf16",
    "per_device_train_batch_size",
    "push_to_hub",
    "hub_",
    "disable_tqdm",
)
"""The starts of the `TrainingArguments` that say nothing of training."""


def default_tokens(options: RecipeOptions, device: torch.device) -> int | None:
    """The budget of training tokens, `--max_minutes` aside. None stands for all of the user's data."""
    if options.train_tokens is not None or options.objective == "finetune":
        return options.train_tokens
    return max(_CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS, options.calibration_tokens or 0)


def calibration_tokens(options: RecipeOptions, tokens: int) -> int:
    """How many of a run's `tokens` it calibrates on."""
    if options.calibration_tokens is not None:
        return min(tokens, options.calibration_tokens)
    if options.objective == "finetune":  # it moves the weights afterwards, so more would be wasted
        return min(tokens, DEFAULT_TOKENS)
    return _ENOUGH_FOR_CALIBRATION if tokens >= 2 * _ENOUGH_FOR_CALIBRATION else tokens


def token_budget(
    settings: Settings,
    arguments: TrainingArguments,
    student: LanguageModel,
    teacher: LanguageModel,
    length: int,
    is_streamed: bool = False,
) -> int | None:
    """The budget of training tokens. For `--max_minutes`, it loads the teacher and times a forward pass."""
    options = settings.options
    if (minutes := options.max_minutes) is None:
        return default_tokens(options, arguments.device)
    if ranks.count() > 1:
        raise QATError("--max_minutes can time only one process: use --train_tokens.")
    if is_streamed:
        raise QATError("--max_minutes cannot time a model that does not fit the device: use --train_tokens.")
    model = load_teacher(teacher.source, settings.quantization.train_mode, arguments.device)
    seconds = _seconds_per_token(model, arguments, length)
    grids = [each.grid for each in make_plan(student.skeleton, settings.quantization).schemes.values()]
    cost = partial(_cost, options, grids, arguments.num_train_epochs)
    allowed = 60 * minutes / seconds
    tokens = length * bisect_right(range(length, int(allowed), length), allowed, key=cost)
    if tokens < length:
        least = cost(length) * seconds / 60
        raise QATError(
            f"--max_minutes {minutes:g} is too short on this device: allow {1.2 * least:.2g} or more."
        )
    width = model.config.get_text_config().hidden_size
    needed = activation_cache_bytes(calibration_tokens(options, tokens), width, arguments.device)
    needed += teacher_cache_bytes(tokens, width)
    # The user's data may run out long before the time does.
    if not options.has_data and needed > (free := shutil.disk_usage(nearest_existing(cache_root())).free):
        raise QATError(
            f"--max_minutes {minutes:g} would fill a cache of {gibibytes(needed)}, on a disk "
            f"that has {gibibytes(free)}: lower it, or set HF_QAT_CACHE to a larger disk."
        )
    logger.info("--max_minutes allows about %d tokens. Repeat this run with --train_tokens.", tokens)
    return tokens


def _cost(options: RecipeOptions, grids: list[Grid], epochs: float, tokens: int) -> float:
    calibrated = calibration_tokens(options, tokens)
    is_split = options.objective == "distill" and calibrated < tokens
    teaching = (options.distill_weight > 0) if options.has_data else _WRITING_COST
    calibrating = _CALIBRATION_COST + _RECONSTRUCTION_COST * default_passes(grids, calibrated)
    training = epochs * _EPOCH_COST * (tokens - is_split * calibrated)
    return _FIXED_COST + teaching * tokens + calibrating * calibrated + training


def teacher_cache_bytes(tokens: int, hidden_size: int) -> int:
    return 2 * tokens * hidden_size


def activation_cache_bytes(tokens: int, hidden_size: int, device: torch.device) -> int:
    """The disk for calibration's caches. A CPU keeps three more."""
    return 4 * tokens * hidden_size * (7 if device.type == "cpu" else 4)


@torch.no_grad()
def _seconds_per_token(model: PreTrainedModel, arguments: TrainingArguments, length: int) -> float:
    batch = torch.randint(2, (arguments.per_device_train_batch_size, length), device=arguments.device)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with computing_in(compute_dtype(arguments), arguments.device):
            model(input_ids=batch, use_cache=False).logits[0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times) / batch.numel()


def without_idle_training(
    settings: Settings, source: Source, layout: ProcessLayout, device: torch.device
) -> Settings:
    """Leaves out training that nobody asked for, if it has no tokens of its own or would gain nothing."""
    config, options, given = settings.quantization, settings.options, settings.given.keys()
    is_asked_for = given & _OF_TRAINING or not all(
        name.startswith(_NOT_OF_TRAINING) for name in settings.training
    )
    if is_asked_for or options.objective != "distill" or source.manifest is not None:
        return settings
    is_mild = config.grid == "int" and config.bits >= 4
    is_mild &= not (config.overrides or config.activations or config.embedding_bits)
    budget = None if options.max_minutes else default_tokens(options, device)
    if options.calibration_tokens and options.calibration_tokens == budget:
        reason = "calibration takes the whole budget"
    elif device.type == "cpu" and layout == ONE_PROCESS and is_mild and not given & _OWN_BUDGET:
        reason = "at this budget it would gain nothing"
    else:
        return settings
    logger.info("Training is left out: %s. --num_train_epochs 1 keeps it.", reason)
    return replace(settings, training={**settings.training, "num_train_epochs": 0})
