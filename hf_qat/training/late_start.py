"""When a fine-tune may learn in float, and be calibrated afterwards.

Each code that a fine-tune changes brings an error that no other weight makes up for, so training on the grid
from the start slowly undoes calibration.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.layers.shards import is_sharded
from hf_qat.layers.trainable import trainable_layers

NEAR_THE_END = 0.9
"""From this share of the steps on, calibration prepares the model to be kept, and not to learn more."""
_PLAIN_LOSSES = ("Trainer.compute_loss", "SFTTrainer.compute_loss")
_FEWEST_STEPS = 20
"""A shorter run changes few codes."""


def obstacle_to(model: PreTrainedModel, trainer: Any) -> str | None:
    """What rules out training this model in float, if anything does."""
    layers, args = trainable_layers(model).values(), trainer.args
    is_frozen = any(each.has_frozen_base or each.adapter or not each.latent.requires_grad for each in layers)
    is_wrapped = is_sharded(model) or args.torch_compile or "hf_quantizer" not in vars(model)
    obstacles = {
        "the model is calibrated already": any(layer.calibrated for layer in layers),
        'it needs train_mode="full", with no adapter and no frozen layer': is_frozen,
        "activations are quantized": any(layer.scheme.activations for layer in layers),
        "the model is sharded, compiled or part of another": is_wrapped,
        "the loss has a teacher or a reference": getattr(trainer, "distill_weight", 0)
        or hasattr(trainer, "ref_model"),
        "a checkpoint on SIGTERM has no time to calibrate": args.enable_jit_checkpoint,
    }
    return next((cause for cause, holds in obstacles.items() if holds), None)


def is_plain_fine_tune(trainer: Any, steps: int) -> bool:
    """Whether a late start is the default. Another loss may distil, which teaches a float model nothing."""
    has_plain_loss = trainer.compute_loss.__qualname__ in _PLAIN_LOSSES and not trainer.compute_loss_func
    return steps >= _FEWEST_STEPS and (has_plain_loss or getattr(trainer, "distill_weight", None) == 0)


def forget_momentum(optimizer: torch.optim.Optimizer, gains: Iterable[Tensor]) -> None:
    """Channel scaling negates half of the weights, and the gains have seen only gradients of zero."""
    for gain in gains:
        optimizer.state.pop(gain, None)
    for parameter, state in list(optimizer.state.items()):
        if type(state.get("exp_avg")) is Tensor:  # Adam's second moments hold for either sign
            state["exp_avg"].zero_()
        else:
            del optimizer.state[parameter]
