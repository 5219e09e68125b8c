"""Spreads calibrated latent weights evenly between their codes, as float weights lie.

Coordinate descent leaves the weights of the largest inputs far from any edge. That suits distillation, where
a flipped code mostly undoes calibration. In a fine-tune those codes would not follow the updates.
"""

from operator import itemgetter

import torch

from hf_qat.calibration.gptq import row_slices
from hf_qat.grids.quantize import from_positions, positions, quantize
from hf_qat.kernels.device import generator_for
from hf_qat.layers.trainable import TrainableLayer

LARGEST_OFFSET = 0.48
"""From a code, in positions. On the very edge, any update would flip it."""


def dither(layer: TrainableLayer, objective: str | None) -> None:
    """Moves each weight that is not clipped to a random place with its code. It needs `editable`.

    Only for a fine-tune may that place be at an edge, and for distillation nothing moves.
    """
    if objective == "distill":
        return
    largest = 0.5 if objective == "finetune" else LARGEST_OFFSET
    generator = torch.Generator().manual_seed(layer.latent.numel())
    matrix, source = layer.matrix, generator_for(layer.latent.device, generator)
    for rows in row_slices(matrix):
        scales = layer.grid.rounding_scales(layer.params.map(itemgetter(rows)))
        codes = quantize(matrix[rows], scales)
        offsets = torch.rand(codes.shape, generator=source, device=source.device).to(matrix.device)
        moved = from_positions(offsets.sub_(0.5).clamp_(-largest, largest).add_(codes), scales)
        is_inside = positions(matrix[rows], scales).sub_(codes).abs_() <= 0.5
        matrix[rows] = moved.where(is_inside & (quantize(moved, scales) == codes), matrix[rows])
