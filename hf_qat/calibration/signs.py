"""Keeps the errors of a lopsided grid from all having one sign.

A symmetric grid has one level fewer above zero than below, so clipping lowers the mean of every layer's
weights. At 2 bits, layer after layer then amplifies hidden states whose entries share a sign, until a token's
runs away. With about half of the channels negated, the errors no longer line up with that direction. Negating
those whose large weights are positive also clips fewer.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from hf_qat.grids.quantize import grouped
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.trainable import TrainableLayer

_HIGHEST_LEVEL = {2: 1.0, 3: 1.8}
"""By bits, about where it lies, in root mean squares of a group. Finer grids clip too little to matter."""
_COST_OF_A_SHARED_ERROR = 100
"""In costs of an error in the median input."""


def is_lopsided(scheme: Scheme) -> bool:
    return scheme.grid.is_lopsided and scheme.grid.bits in _HIGHEST_LEVEL


def gains_from_negating(layer: TrainableLayer, output_costs: Tensor, input_costs: Tensor) -> Tensor:
    """`[out, in]`: how much less each weight would lose to clipping with the other sign."""
    if not is_lopsided(layer.scheme):
        return torch.zeros_like(layer.matrix)
    groups = grouped(layer.matrix, layer.grid.groups(layer.matrix.shape[1]))
    highest = _HIGHEST_LEVEL[layer.grid.bits] * groups.square().mean(-1, keepdim=True).sqrt()
    gains = groups.abs().sub_(highest).clamp_min_(0).square_().copysign_(groups).flatten(-2)
    return gains.mul_(output_costs.unsqueeze(-1)).mul_(input_costs)


def against_shared_errors(hessian: Tensor, layers: Iterable[TrainableLayer]) -> Tensor:
    """For layers whose inputs cannot be negated: makes GPTQ cancel each row's errors. Works in place."""
    if any(is_lopsided(layer.scheme) for layer in layers):
        hessian.add_(_COST_OF_A_SHARED_ERROR * hessian.diagonal().median() / len(hessian))
    return hessian
