"""Rounds a block's layers in turn, each aiming at the float model's output.

A layer's inputs carry the errors of all layers before it. Before it is rounded, its weight moves by the least
squares step that undoes them (as in GPTAQ, Li et al. 2025, and Qronos, Zhang et al. 2025).
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_qat.calibration.block import Block
from hf_qat.calibration.probes import input_groups, input_of
from hf_qat.calibration.rounding import cholesky, round_layer
from hf_qat.calibration.statistics import damped, products
from hf_qat.kernels.device import ambient_dtype, computing_in
from hf_qat.layers.trainable import TrainableLayer, standing_in

_RIDGE = 0.3
"""Most of what a layer's inputs lack is noise, which a weaker ridge would learn by heart."""


def round_block(block: Block, batches: Sequence[int]) -> None:
    """Sets the grid and the latent weight of each layer that the block calls."""
    dtype = ambient_dtype(block.layers[0].latent.device)
    originals = {layer: layer.matrix.to(dtype, copy=True) for layer in block.layers}
    current = dict(originals)
    for group in input_groups(partial(block.quantized.run, 0), block.layers):
        hessian, drift = _statistics(block, batches, group, originals, current)
        with computing_in(torch.float32, hessian.device):
            normal = damped(hessian)
            factor = cholesky(normal + (_RIDGE * (1 + normal.diagonal())).diag())
            step = (torch.cholesky_solve(drift, factor).T / hessian.diagonal().mean()).nan_to_num(0, 0, 0)
            for layer, change in zip(group, step.split([len(layer.matrix) for layer in group]), strict=True):
                round_layer(layer, layer.matrix + change, hessian)
                current[layer] = layer.quantized().dequantize().to(dtype)


def _statistics(
    block: Block,
    batches: Sequence[int],
    group: list[TrainableLayer],
    originals: dict[TrainableLayer, Tensor],
    current: dict[TrainableLayer, Tensor],
) -> tuple[Tensor, Tensor]:
    """The inputs' products with themselves, and with what the group's outputs would lack in float."""
    first, weight = group[0], torch.cat([originals[layer] for layer in group])
    hessian = first.matrix.new_zeros(weight.shape[1], weight.shape[1])
    drift = first.matrix.new_zeros(weight.shape[1], weight.shape[0])
    with standing_in(current):
        is_last = len(group) == 1 and _adds_to_output(block, first)
    for index in batches:
        with standing_in(current):
            inputs, outputs = input_of(first, partial(block.quantized.run, index), finish=is_last)
        if inputs is None:
            continue
        batch = block.batches[index]
        rows = batch.weighted(inputs)
        hessian += products(rows, rows)
        if is_last:  # it can make up for the errors in the residual stream too
            lacking = block.targets[index] - outputs
        else:
            with standing_in(originals):
                wanted, _ = input_of(first, partial(block.original.run, index))
            if wanted is None or wanted.shape != inputs.shape:  # an expert that got other tokens
                continue
            lacking = linear(wanted - inputs, weight)
        drift += rows.T @ batch.weighted(lacking)
    return hessian, drift


def _adds_to_output(block: Block, layer: TrainableLayer) -> bool:
    """Whether a shift of the layer's output shifts the block's output by as much."""
    if len(layer.matrix) != block.targets[0].shape[-1]:
        return False
    plain = block.quantized.run(0).float()
    with layer.register_forward_hook(lambda module, args, output: output.float() + 1):
        shifted = block.quantized.run(0).float()
    return bool((shifted - plain - 1).abs().mean() < 1e-3)
