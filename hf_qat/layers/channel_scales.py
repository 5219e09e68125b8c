"""How calibration has scaled a layer's channels, so that an adapter can keep those of the float model."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.layers.trainable import TrainableLayer, trainable_layers


class ChannelScales(NamedTuple):
    """A layer's weight is the float model's times `rows[:, None] * columns`."""

    rows: Tensor
    columns: Tensor
    is_known: bool
    """Whether this process did the scaling. A checkpoint's factors may not start from the float model."""


def channel_scales(layer: TrainableLayer) -> ChannelScales:
    """The factors on record for the layer, or ones if it has none."""
    device, known = layer.base_scale.device, getattr(layer, "channel_scales", None)
    if known is None:
        rows, columns = (torch.ones(size, device=device) for size in layer.matrix.shape)
        return ChannelScales(rows, columns, not layer.calibrated)
    return ChannelScales(known.rows.to(device), known.columns.to(device), known.is_known)


def note_scaling(layer: TrainableLayer, rows: Tensor | float = 1, columns: Tensor | float = 1) -> None:
    """Records that channel scaling has multiplied the layer's rows and columns by these factors."""
    known = channel_scales(layer)
    vars(layer)["channel_scales"] = known._replace(rows=known.rows * rows, columns=known.columns * columns)


def restore_scaling(layer: TrainableLayer, stored: Tensor | None) -> None:
    """Reads the record from a checkpoint's row and column factors, joined. Format version 1 has none."""
    if stored is None:
        vars(layer).pop("channel_scales", None)
    elif not torch.equal(stored := stored.to(layer.base_scale), torch.cat(channel_scales(layer)[:2])):
        rows, columns = stored.split(list(layer.matrix.shape))
        vars(layer)["channel_scales"] = ChannelScales(rows, columns, is_known=False)


def knows_scaling(model: PreTrainedModel) -> bool:
    """Whether every layer's factors from the float model are on record. A finished model has none."""
    is_known = all(channel_scales(layer).is_known for layer in trainable_layers(model).values())
    return model.hf_quantizer.starts_from_float and is_known
