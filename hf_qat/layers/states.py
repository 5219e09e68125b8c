"""States that calibration and distillation put trainable layers in for a while."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from hf_qat.grid.quantize import grouped
from hf_qat.layers.trainable import StandIn, TrainableLayer, trainable_layers


@contextmanager
def standing_in(weights: Mapping[TrainableLayer, Tensor | StandIn]) -> Iterator[None]:
    """Inside, the layers use these `[out, in]` weights."""
    before = {layer: layer.stand_in for layer in weights}
    for layer, weight in weights.items():
        layer.stand_in = weight
    try:
        yield
    finally:
        for layer, earlier in before.items():
            layer.stand_in = earlier


def unquantized(layers: Iterable[TrainableLayer]) -> AbstractContextManager[None]:
    """Inside, the layers use their latent weights."""
    return standing_in(dict.fromkeys(layers, StandIn.LATENT))


def make_float(model: nn.Module) -> None:
    """The same for good, which turns a model fresh from float weights into its own teacher."""
    model.requires_grad_(False)
    for layer in trainable_layers(model).values():
        layer.stand_in = StandIn.LATENT
        vars(layer).pop("adapter", None)


@contextmanager
def editable(layers: Iterable[TrainableLayer]) -> Iterator[None]:
    """Inside, each layer's `matrix` is its whole latent weight, in fp32, and may be written to."""
    frozen = {id(layer.latent): layer for layer in layers if layer.has_frozen_base}.values()
    for layer in frozen:
        layer.widen_base()
    try:
        yield
    finally:
        for layer in frozen:
            layer.narrow_base()


@torch.no_grad()
def forget_grid(layer: TrainableLayer) -> None:
    """Leaves a latent weight that stands for the layer by itself, ready for a new grid."""
    has_update = layer.lora_b is not None and bool(layer.lora_b.any())
    if has_update or layer.scale_log_gain.any() or not layer.latent.is_floating_point():
        with editable([layer]):
            gain = layer.scale_log_gain.exp().unsqueeze(-1)
            grouped(layer.matrix, gain.shape[-2]).mul_(gain)
            layer.set_grid(layer.scale, layer.zero_point)
