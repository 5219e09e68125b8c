"""Default learning rates. They are set in steps of the grid, so they suit any bit width and model."""

import torch
from torch import nn

from hf_qat.grid.scheme import Scheme
from hf_qat.layers.sharding import whole
from hf_qat.layers.trainable import TrainableLayer, trainable_layers

CODE_RATES = {2: 5e-4, 3: 1e-3, 4: 5e-4, 8: 5e-4}
"""By bits: how far one update may move a latent weight.

Three bits leave more for training to mend than four. At two, a few wrong codes can ruin whole rows of text.
"""
_OUTERMOST_LEVEL_RATE = 4e-3
_STEPS_THAT_MOVE_CODES = 500
_LARGEST_BOOST = 16


def distillation_rate(model: nn.Module) -> float:
    layers = trainable_layers(model).values()
    rates = [CODE_RATES[layer.scheme.bits] * layer.base_scale.median() for layer in layers]
    return float(torch.stack([rate.cpu() for rate in rates]).median())


def default_scale_rate(scheme: Scheme) -> float:
    return _OUTERMOST_LEVEL_RATE / -scheme.min_code


def fine_tuning_scale_rate(layer: TrainableLayer, weight_rate: float, steps: int) -> float:
    """A short fine-tune moves few weights far enough to change a code, so the scales must learn for them.

    Under Adam, one scale at `matching` lowers the loss as fast as its group's weights at `weight_rate`.
    """
    least, scales = default_scale_rate(layer.scheme), whole(layer.base_scale)
    typical_weight = float(scales.median()) * -layer.scheme.min_code / 3
    matching = weight_rate * (layer.latent.numel() / scales.numel()) ** 0.5 / typical_weight
    return max(least, min(matching, least * min(_LARGEST_BOOST, _STEPS_THAT_MOVE_CODES / max(1, steps))))
