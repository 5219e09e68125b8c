"""Level decay: weight decay towards the level that a latent weight rounds to, instead of towards zero.

A weight's best value nearly always lies between two levels. Its straight-through gradient therefore never
vanishes, and carries it to the edge, where its code flips back and forth. Under decay, a code changes only
if the gradient stays large against its noise, so that the learning rate can be ten times as high.
"""

from collections.abc import Iterable

import torch

from hf_qat.layers.base import oriented
from hf_qat.layers.shards import fill_shard, whole
from hf_qat.layers.trainable import TrainableLayer

STEPS_AT_ONCE = 8
"""The decay is slow beside the updates, so one pass over the weights serves so many."""


@torch.no_grad()
def decay_to_levels(
    layers: Iterable[TrainableLayer], optimizer: torch.optim.Optimizer, strength: float
) -> None:
    """Applies the decay of STEPS_AT_ONCE updates, and changes no code. With shards, all ranks must call it.

    In one update, a weight moves by its learning rate times `strength` times its offset in gaps of the grid.
    """
    groups = optimizer.param_groups
    rates = {each: float(group["lr"]) for group in groups for each in group["params"] if each.requires_grad}
    for layer in {layer.latent: layer for layer in layers if layer.latent in rates}.values():
        latent = whole(layer.latent)
        weight, scales = layer.grid.rounding_scales(layer.params.map(whole)).by_group(oriented(layer, latent))
        reach = STEPS_AT_ONCE * rates[layer.latent] * strength / scales.levels.spacing
        weight.lerp_(scales.nearest_weight(weight), (reach / scales.step.abs()).clamp_max_(1))
        if hasattr(layer.latent, "full_tensor"):
            fill_shard(layer.latent, latent)
