"""Quantizes the layers outside any stack of blocks, such as embeddings and heads."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from torch import Tensor
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch
from hf_qat.calibration.dither import dither
from hf_qat.calibration.gptq import ErrorFeedback, quantize_layer
from hf_qat.calibration.hessian import Hessian
from hf_qat.calibration.hooks import watching_inputs
from hf_qat.calibration.stacks import run_without_head
from hf_qat.kernels.device import in_full_precision, release_freed_memory, working_memory
from hf_qat.layers.base import PROJECTIONS
from hf_qat.layers.states import editable, share_tensor_scales
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.log import progress


def quantize_outside_blocks(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch], objective: str | None
) -> None:
    """Projections get GPTQ, and embeddings only the search for scales.

    A tied pair is quantized as the head, whose errors cost many times what the embedding's do.
    """
    names = {layer: name for name, layer in trainable_layers(model).items()}
    share_tensor_scales({names[layer]: layer for layer in layers})
    by_weight = {
        id(layer.latent): layer for layer in sorted(layers, key=lambda x: isinstance(x, PROJECTIONS))
    }
    projections = [layer for layer in by_weight.values() if isinstance(layer, PROJECTIONS)]
    others = [(layer, None) for layer in by_weight.values() if not isinstance(layer, PROJECTIONS)]
    for layer, inputs in chain(input_feedbacks(model, projections, batches), others):
        with in_full_precision(model.device), editable([layer]):
            quantize_layer(layer, layer.matrix, inputs)
            if inputs is not None:
                dither(layer, objective)


def input_feedbacks(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> Iterator[tuple[TrainableLayer, ErrorFeedback | None]]:
    """GPTQ's error feedback for each layer, from as many passes of the whole model as memory requires.

    It is None for a layer that the batches do not reach.
    """
    hessians: dict[TrainableLayer, Hessian] = {}

    def take(batch: Batch, layer: TrainableLayer, inputs: Tensor) -> None:
        if len(inputs):
            hessians[layer].add(inputs, batch.root_weights(inputs))

    room = min(ranks.gathered(working_memory(model.device) // 2))
    for run in ranks.buckets(layers, lambda layer: 4 * layer.matrix.shape[1] ** 2, room):
        hessians |= {layer: Hessian(layer.matrix.shape[1], layer.matrix.device) for layer in run}
        for batch in progress(batches, "Gathering Hessians", "batch"):
            with watching_inputs(run, partial(take, batch)):
                run_without_head(model, batch)
        for layer in run:
            release_freed_memory()
            hessian = hessians.pop(layer)
            hessian.add_other_ranks()
            yield layer, ErrorFeedback.of_inputs(hessian.damped(), [layer]) if hessian.is_usable else None
