"""The GPTQ step: quantizes a block's layers in the order of their calls, each on the outputs of the last."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hf_qat import ranks
from hf_qat.calibration.block import Block
from hf_qat.calibration.channel_scaling import against_shared_errors
from hf_qat.calibration.experts import quantize_experts
from hf_qat.calibration.gptq import ErrorFeedback, quantize_group, quantize_layer
from hf_qat.calibration.hooks import noting_calls
from hf_qat.calibration.input_error_correction import correction, gather_input_errors, ridge_factor
from hf_qat.calibration.reuse import keep_outputs, pays_to_reuse
from hf_qat.kernels.device import in_full_precision, release_freed_memory
from hf_qat.layers.base import find_layers
from hf_qat.layers.experts import SplitExperts, find_experts
from hf_qat.layers.offloading import is_offloaded
from hf_qat.layers.states import float_weights, quantized_weights, share_tensor_scales, standing_in
from hf_qat.layers.trainable import TrainableLayer


def fit_tensor_scales(block: Block) -> None:
    """Fits the scale of each whole tensor, on grids that have one, to the weights after channel scaling."""
    share_tensor_scales(find_layers(block.module, TrainableLayer))


def gptq(block: Block, input_error_correction: bool = True, output_feedback: bool = True) -> None:
    """Sets the grid and the latent weight of each of the block's layers.

    Args:
        block: The block to quantize.
        input_error_correction: Whether a layer first moves to undo the errors of earlier ones (GPTAQ).
        output_feedback: Whether errors pass between a layer's outputs (YAQA), as well as between its inputs.
    """
    statistics = block.statistics
    statistics.hessians.clear()  # they are of the float model's inputs
    originals = float_weights(block.layers)

    def tidy() -> None:
        """The heap gets more holes with each block. Only a streamed model is worth the page faults."""
        if is_offloaded(block.module):
            release_freed_memory()

    def correct_and_quantize(group: list[TrainableLayer]) -> None:
        tidy()
        hessian, halves, is_of_inputs = gather_input_errors(block, group, originals)
        if not hessian.is_usable:
            return
        tidy()

        def feedback() -> ErrorFeedback:
            damped = against_shared_errors(hessian.damped(), set(group) - statistics.negated)
            return ErrorFeedback.of_inputs(damped, group)

        with in_full_precision(halves.device):
            inputs, (factor,) = ranks.divided([feedback, lambda: [ridge_factor(hessian)]], halves.device)
            tidy()
            weight = torch.cat([layer.matrix for layer in group])
            if input_error_correction:
                weight += correction(factor, halves, weight if is_of_inputs else None)
            tokens = hessian.tokens
            hessian = halves = factor = None  # type: ignore[assignment]  # `del` cannot, as tasks name them
            tidy()
            weights = dict(zip(group, weight.split([len(each.matrix) for each in group]), strict=True))
            fishers = statistics.fishers if output_feedback else {}
            quantize_group(weights, ErrorFeedback(*inputs), fishers, tokens)

    groups = {group[0]: group for group in block.groups}
    experts = list(find_experts(block.module).values())
    order: list[Any] = list(groups)
    with standing_in(originals):  # a quantized weight takes the place of each in turn
        if experts:
            with noting_calls([*groups, *experts]) as order:
                block.quantized.run(0)
        for module in order:
            if isinstance(module, SplitExperts):
                quantize_experts(block, module)
            else:
                correct_and_quantize(groups[module])
            done = groups.get(module) or list(find_layers(module, TrainableLayer).values())
            for layer, weight in quantized_weights(layer for layer in done if layer.calibrated).items():
                layer.stand_in = weight
            if done and module is not order[-1] and pays_to_reuse(block.quantized):
                for part in _finished_parts(block, done[0]):
                    keep_outputs(block.quantized, part)
    for layer in block.layers:
        if not layer.calibrated:  # the data never reached it
            block.quantized.shortcuts.clear()
            quantize_layer(layer, layer.matrix)


def _finished_parts(block: Block, layer: TrainableLayer) -> Iterator[nn.Module]:
    """The part of the block that holds this layer among others, such as attention, if all are quantized."""
    for part in block.module.children():
        layers = find_layers(part, TrainableLayer).values()
        if layer in layers and len(layers) > 1 and all(each.calibrated for each in layers):
            yield part
