"""Default learning rates. They are set in steps of the grid, so they suit any bit width and model."""

import torch
from torch import nn

from hf_qat.grid.scheme import Scheme
from hf_qat.layers.trainable import trainable_layers

CODE_RATES = {2: 3e-3, 3: 1e-3, 4: 5e-4, 8: 5e-4}
"""By bits: how far one update may move a latent weight. Coarser grids leave more for training to mend."""
_OUTERMOST_LEVEL_RATE = 4e-3


def distillation_rate(model: nn.Module) -> float:
    layers = trainable_layers(model).values()
    rates = [CODE_RATES[layer.scheme.bits] * layer.base_scale.median() for layer in layers]
    return float(torch.stack([rate.cpu() for rate in rates]).median())


def default_scale_rate(scheme: Scheme) -> float:
    return _OUTERMOST_LEVEL_RATE / -scheme.min_code
