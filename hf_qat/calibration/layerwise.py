"""The GPTQ step: quantizes a block's layers in the order of their calls, each on the outputs of the last."""

from functools import partial

import torch

from hf_qat.calibration.block import Block
from hf_qat.calibration.channel_scaling import against_shared_errors
from hf_qat.calibration.experts import quantize_experts
from hf_qat.calibration.gptq import ErrorFeedback, quantize_group, quantize_layer
from hf_qat.calibration.hooks import call_order
from hf_qat.calibration.input_error_correction import correction, gather_input_errors
from hf_qat.kernels.device import ambient_dtype, in_full_precision
from hf_qat.layers.base import find_layers
from hf_qat.layers.experts import SplitExperts, find_experts
from hf_qat.layers.states import share_tensor_scales, standing_in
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
    dtype = ambient_dtype(block.layers[0].latent.device)
    originals = {layer: layer.matrix.to(dtype, copy=True) for layer in block.layers}

    def correct_and_quantize(group: list[TrainableLayer]) -> None:
        hessian, errors = gather_input_errors(block, group, originals)
        if not hessian.is_usable:
            return
        with in_full_precision(errors.device):
            change = correction(hessian, errors) if input_error_correction else torch.zeros_like(errors[0].T)
            inputs = ErrorFeedback.of_inputs(
                against_shared_errors(hessian.damped(), set(group) - statistics.negated), group
            )
            del hessian, errors
            changes = zip(group, change.split([len(each.matrix) for each in group]), strict=True)
            weights = {layer: layer.matrix + own for layer, own in changes}
            quantize_group(weights, inputs, statistics.fishers if output_feedback else {})
        for layer in group:
            layer.stand_in = layer.quantized_matrix().to(dtype)

    groups = {group[0]: group for group in statistics.groups}
    experts = list(find_experts(block.module).values())
    with standing_in(originals):  # a quantized weight takes the place of each in turn
        order = call_order(partial(block.quantized.run, 0), [*groups, *experts]) if experts else list(groups)
        for module in order:
            if isinstance(module, SplitExperts):
                quantize_experts(block, module)
                for layer in find_layers(module, TrainableLayer).values():
                    layer.stand_in = layer.quantized_matrix().to(dtype)
            else:
                correct_and_quantize(groups[module])
    for layer in block.layers:
        if not layer.calibrated:  # the data never reached it
            quantize_layer(layer, layer.matrix)
