"""A fine-tune that learns in float, and is calibrated shortly before its end.

Each code that a fine-tune changes brings an error that no other weight makes up for, so training on the grid
from the start slowly undoes calibration. Calibrating afterwards leaves no steps in which the scales, norms
and embeddings could adapt to the codes. A late start has both.
"""

from typing import Any

import torch
from transformers import PreTrainedModel

from hf_qat.layers.shards import is_sharded
from hf_qat.layers.trainable import trainable_layers

DEFAULT_START = 0.9
FEWEST_STEPS = 20
"""A shorter run would leave under two steps for the grid."""
_STEPS_WITHOUT_RESTART = 128
_LEAST_SHARE_OF_PEAK = 0.02


def obstacle_to(model: PreTrainedModel, trainer: Any) -> str | None:
    """What rules out training this model in float, if anything does."""
    layers = trainable_layers(model).values()
    obstacles = {
        "the model is calibrated already": any(layer.calibrated for layer in layers),
        'it needs train_mode="full", and no adapter': any(
            each.has_frozen_base or each.adapter for each in layers
        ),
        "activations are quantized": any(layer.scheme.activations for layer in layers),
        "the model is sharded, compiled or part of another": is_sharded(model)
        or trainer.args.torch_compile
        or "hf_quantizer" not in vars(model),
        "the loss has a teacher or a reference": getattr(trainer, "distill_weight", 0)
        or hasattr(trainer, "ref_model"),
    }
    return next((cause for cause, holds in obstacles.items() if holds), None)


def share_of_peak(optimizer: torch.optim.Optimizer) -> float:
    """How far the schedule has come down."""
    shares = [
        float(each["lr"] / each["initial_lr"]) for each in optimizer.param_groups if each.get("initial_lr")
    ]
    return max(_LEAST_SHARE_OF_PEAK, max(shares, default=1))


def restart_factor(share: float, steps_left: int) -> float:
    """On all learning rates. With few steps left they go back to their peak, or nothing would adapt."""
    return min(1 / share, max(1, _STEPS_WITHOUT_RESTART / steps_left))
