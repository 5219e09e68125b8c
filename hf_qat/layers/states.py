"""States that calibration and distillation put trainable layers in for a while."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_qat.grids.quantize import grouped
from hf_qat.kernels.device import ambient_dtype
from hf_qat.layers.base import overriding
from hf_qat.layers.roles import fused_sets
from hf_qat.layers.trainable import LATENT, LEARNING, TrainableLayer, trainable_layers


def standing_in(weights: Mapping[TrainableLayer, Tensor]) -> AbstractContextManager[None]:
    """A context in which the layers use these `[out, in]` weights instead of their quantized ones."""
    return overriding("stand_in", weights)


def unquantized(layers: Iterable[TrainableLayer]) -> AbstractContextManager[None]:
    """A context in which the layers use their latent weights, unrounded."""
    return overriding("stand_in", dict.fromkeys(layers, LATENT))


def float_weights(layers: Iterable[TrainableLayer]) -> dict[TrainableLayer, Tensor]:
    """For `standing_in`: copies of the latent weights, cast once for the many passes that follow."""
    return {layer: layer.float_weight().to(ambient_dtype(layer.latent.device), copy=True) for layer in layers}


def quantized_weights(layers: Iterable[TrainableLayer]) -> dict[TrainableLayer, Tensor]:
    """As `float_weights`, for the values of the codes."""
    return {layer: layer.quantized_matrix().to(ambient_dtype(layer.latent.device)) for layer in layers}


def begin_float_phase(model: Any, calibration: Callable[[], None]) -> None:
    """Lets the latent weights learn unrounded, until `calibrate_if_due` runs this `calibration`."""
    model.hf_quantizer.due_calibration = calibration
    for layer in trainable_layers(model).values():
        layer.stand_in = LEARNING


@torch.no_grad()
def end_float_phase(model: Any) -> None:
    """Gives the layers that are in one grids that span what their weights have become."""
    layers = {
        name: each
        for name, each in trainable_layers(model).items()
        if isinstance(each.stand_in, str) and each.stand_in == LEARNING
    }
    for layer in layers.values():
        layer.stand_in = None
        layer.set_grid(layer.grid.round_to_nearest(layer.matrix))
    share_tensor_scales(layers)


def due_calibration(model: Any) -> Callable[[], None] | None:
    """The call that calibrates a model which has had a float phase. It stays due until it has succeeded."""
    calibration = getattr(vars(model).get("hf_quantizer"), "due_calibration", None)
    if calibration is not None and all(layer.calibrated for layer in trainable_layers(model).values()):
        calibration = model.hf_quantizer.due_calibration = None
    return calibration


def calibrate_if_due(model: nn.Module) -> None:
    """All ranks must call it."""
    if (calibrate := due_calibration(model)) is not None:
        calibrate()


def make_float(model: nn.Module) -> None:
    """Makes every layer use its latent weight from now on, so that a fresh model serves as the teacher."""
    model.requires_grad_(False)
    for layer in trainable_layers(model).values():
        layer.stand_in = LATENT
        vars(layer).pop("adapter", None)


@contextmanager
def editable(layers: Iterable[TrainableLayer]) -> Iterator[None]:
    """A context in which each layer's `matrix` is its whole latent weight, in fp32, and may be written to."""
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
    """Merges the learned gains and the low-rank update into the latent weight, ready for a new grid."""
    has_update = layer.lora_b is not None and bool(layer.lora_b.any())
    if not (has_update or any(gain.any() for gain in layer.gains) or not layer.latent.is_floating_point()):
        return
    with editable([layer]):
        state = layer.state()
        learned = state.learned(layer.grid)
        weight, scales = layer.grid.scales(state.frozen).by_group(layer.matrix)
        if scales.offset is not None:
            weight.add_(scales.offset)
        if (gain := state.scale_log_gain) is not None:
            grouped(layer.matrix, gain.shape[-1]).mul_(gain.exp().unsqueeze(-1))
        if (offset := layer.grid.scales(learned).offset) is not None:
            weight.sub_(offset.unsqueeze(-1))
        layer.set_grid(learned)


@torch.no_grad()
def share_tensor_scales(layers: Mapping[str, TrainableLayer]) -> None:
    """Refits per-tensor scales, one for each set of layers that a runtime fuses. It needs `editable`."""
    for names in fused_sets({name: layer.scheme for name, layer in layers.items()}):
        members = [layers[name] for name in names]
        if (shared := members[0].grid.fit_shared(layer.matrix for layer in members)) is not None:
            for layer in members:
                layer.set_grid(layer.grid.round_to_nearest(layer.matrix, shared))
