"""A sample of a layer's rows, on which the monitor and the default rates are measured."""

from typing import Any

from hf_qat.grids.latent import LatentState
from hf_qat.layers.base import oriented
from hf_qat.layers.shards import whole
from hf_qat.layers.trainable import STATE, TrainableLayer


def sampled_rows(layer: TrainableLayer, weights: int) -> LatentState:
    """Evenly spaced rows, with the low-rank update merged in. If they are sharded, all ranks must call it."""
    tensors = [layer.latent, *(getattr(layer, name) for name in STATE[1:])]
    base, *others, lora_a = [None if each is None else whole(each) for each in tensors]
    assert base is not None
    base = oriented(layer, base)
    count = min(len(base), max(4, weights // base.shape[1]))
    stride = len(base) // count
    chosen = slice(stride // 2, stride * count, stride)
    rows: list[Any] = [None if each is None else each[chosen].clone() for each in (base, *others)]
    state = LatentState._make([*rows, lora_a])
    return state._replace(weight=state.latent(layer.grid), lora_b=None, lora_a=None)
