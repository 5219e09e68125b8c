"""Rounds a block's layers in turn, each aiming at the float model's output.

A layer's inputs carry the errors of all layers before it, so its weight first moves to undo them.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_qat import ranks
from hf_qat.calibration.aiming import add_in_halves, aiming_step
from hf_qat.calibration.block import Block
from hf_qat.calibration.experts import round_experts
from hf_qat.calibration.probes import call_order, input_of
from hf_qat.calibration.rounding import Compensation, round_layer
from hf_qat.calibration.signs import against_shared_errors
from hf_qat.calibration.statistics import InputStatistics, discounted
from hf_qat.calibration.survey import Survey
from hf_qat.kernels.device import ambient_dtype, computing_in
from hf_qat.layers.base import find_layers
from hf_qat.layers.experts import SplitExperts, find_experts
from hf_qat.layers.states import standing_in
from hf_qat.layers.trainable import TrainableLayer

Weights = dict[TrainableLayer, Tensor]


def round_block(block: Block, survey: Survey) -> None:
    """Sets the grid and the latent weight of each layer."""
    device = block.layers[0].latent.device
    originals = {layer: layer.matrix.to(ambient_dtype(device), copy=True) for layer in block.layers}
    current = dict(originals)
    groups = {group[0]: group for group in survey.groups}
    experts = list(find_experts(block.module).values())
    with standing_in(current):
        order = call_order(partial(block.quantized.run, 0), [*groups, *experts]) if experts else list(groups)
    for module in order:
        if isinstance(module, SplitExperts):
            with standing_in(current):
                round_experts(block, module)
            for layer in find_layers(module, TrainableLayer).values():
                current[layer] = layer.quantized_matrix().to(originals[layer].dtype)
        else:
            _round_group(block, groups[module], survey, originals, current)
    for layer in block.layers:
        if not layer.calibrated:  # the data never reached it
            round_layer(layer, layer.matrix)


def _round_group(
    block: Block, group: list[TrainableLayer], survey: Survey, originals: Weights, current: Weights
) -> None:
    statistics, drift = _gather(block, group, originals, current)
    if not statistics.is_usable:
        return
    with computing_in(torch.float32, drift.device):
        step = aiming_step(statistics, drift)
        inputs = Compensation(against_shared_errors(statistics.damped(), set(group) - survey.negated))
        del statistics, drift
        for layer, change in zip(group, step.split([len(each.matrix) for each in group]), strict=True):
            round_layer(layer, layer.matrix + change, inputs, survey.fishers.pop(layer, None))
            current[layer] = layer.quantized_matrix().to(originals[layer].dtype)


def _gather(
    block: Block, group: list[TrainableLayer], originals: Weights, current: Weights
) -> tuple[InputStatistics, Tensor]:
    """The inputs' statistics, and their products with what the group's outputs would lack, in two halves."""
    first = group[0]
    rows, width = first.matrix.shape
    with standing_in(current):
        is_last = len(group) == 1 and _adds_to_output(block, first)
    statistics = InputStatistics(width, first.matrix.device)
    drift = first.matrix.new_zeros(2, width, rows if is_last else width)
    for index, batch in enumerate(block.batches):
        with standing_in(current):
            inputs, outputs = input_of(first, partial(block.quantized.run, index), finish=is_last)
        if inputs is None:
            continue
        weights = batch.root_weights(inputs)
        if is_last:  # it can make up for the errors in the residual stream too
            target = block.targets[index]
            weights = statistics.add(inputs, discounted(weights, block.original.inputs[index], target))
            lacking = (target - outputs).flatten(0, -2)
        else:
            weights = statistics.add(inputs, weights)
            with standing_in(originals):
                wanted, _ = input_of(first, partial(block.original.run, index))
            if wanted is None or wanted.shape != inputs.shape:  # an expert that got other tokens
                continue
            lacking = wanted - inputs
        add_in_halves(drift, inputs, lacking * weights.square(), index)
    statistics.add_other_ranks()
    ranks.add_up([drift])
    if is_last:
        return statistics, drift
    with computing_in(torch.float32, drift.device):  # from what the inputs lack to what the outputs do
        return statistics, torch.cat([linear(drift, originals[layer].float()) for layer in group], -1)


def _adds_to_output(block: Block, layer: TrainableLayer) -> bool:
    """Whether a shift of the layer's output shifts the block's output by as much."""
    if len(layer.matrix) != block.targets[0].shape[-1]:
        return False
    plain = block.quantized.run(0).float()

    def shift(module: TrainableLayer, args: object, output: Tensor) -> Tensor | None:
        """With several residual streams, the block has more outputs than the layer."""
        return output.float() + 1 if output.numel() == plain.numel() else None

    with layer.register_forward_hook(shift):
        shifted = block.quantized.run(0).float()
    return all(ranks.gathered(bool((shifted - plain - 1).abs().mean() < 1e-3)))
