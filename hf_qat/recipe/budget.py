"""How many tokens a run uses."""

import torch

from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.recipe.settings import RecipeOptions

_CPU_TOKENS = 32_768
_ACCELERATOR_TOKENS = 262_144


def training_tokens(options: RecipeOptions, device: torch.device) -> int | None:
    """None stands for all of the user's data."""
    if options.train_tokens is not None or options.objective == "finetune":
        return options.train_tokens
    return _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS


def calibration_tokens(options: RecipeOptions, available: int) -> int:
    """A fine-tune moves the weights afterwards, so a longer calibration would be wasted on it."""
    return available if options.objective == "distill" else min(available, DEFAULT_TOKENS)
