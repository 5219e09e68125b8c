"""Observes the ranges with which statically quantized activations start training."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from hf_qat.calibration.batches import Batch, leading
from hf_qat.calibration.stacks import run_without_head
from hf_qat.layers.inputs import float_inputs, start_observing, update_ranges
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.log import logger, progress

OBSERVED_TOKENS = 8192


def static_layers(model: PreTrainedModel) -> list[TrainableLayer]:
    return [layer for layer in trainable_layers(model).values() if layer.input_range is not None]


def lacks_ranges(model: PreTrainedModel) -> bool:
    return any(not layer.get_buffer("input_range").any() for layer in static_layers(model))


@torch.no_grad()
def observe_ranges(model: PreTrainedModel, batches: Sequence[Batch]) -> None:
    """Starts the observers afresh, on a model in evaluation mode."""
    if not (layers := static_layers(model)):
        return
    for layer in layers:
        layer.get_buffer("input_range").zero_()
        layer.get_buffer("input_histogram").zero_()
    with float_inputs(layers):
        for batch in progress(leading(batches, OBSERVED_TOKENS), "Observing activations", "batch"):
            start_observing(layers)
            for part in batch.without_padding():
                run_without_head(model, part)
            update_ranges(layers, model.hf_quantizer.quantization_config.observer)
    ranges = [layer.get_buffer("input_range") for layer in layers]
    if unreached := [each for each in ranges if not each.any()]:
        logger.warning("%d layers saw no data, and get the widest range of the others.", len(unreached))
        for each in unreached:
            each.fill_(max(1.0, *map(float, ranges)))
