"""Calibrates the layers outside any stack of blocks: embeddings, heads and the like."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.batches import Batch
from hf_qat.calibration.rounding import round_layer
from hf_qat.calibration.stacks import run_without_head
from hf_qat.calibration.statistics import products
from hf_qat.kernels.device import computing_in, working_memory
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import progress


def round_loose(model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]) -> None:
    """A tied table is rounded for its use as the head, where its errors do the most harm."""
    by_weight = {
        id(layer.latent): layer for layer in sorted(layers, key=lambda x: not isinstance(x, nn.Embedding))
    }
    projections = [layer for layer in by_weight.values() if not isinstance(layer, nn.Embedding)]
    for layer, hessian in gather_hessians(model, projections, batches):
        with computing_in(torch.float32, model.device):
            round_layer(layer, layer.matrix, hessian)
    for layer in by_weight.values():
        if isinstance(layer, nn.Embedding):
            round_layer(layer, layer.matrix, None)


def gather_hessians(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> Iterator[tuple[TrainableLayer, Tensor | None]]:
    """The products of each layer's inputs, from as many passes of the whole model as memory requires."""
    largest = max((4 * layer.matrix.shape[1] ** 2 for layer in layers), default=1)
    size = max(1, working_memory(model.device) // largest)
    for start in range(0, len(layers), size):
        hessians = _hessians(model, layers[start : start + size], batches)
        yield from ((layer, hessians.pop(layer, None)) for layer in layers[start : start + size])


def _hessians(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> dict[TrainableLayer, Tensor]:
    hessians: dict[TrainableLayer, Tensor] = {}

    def gather(batch: Batch, layer: TrainableLayer, args: tuple[Tensor, ...]) -> None:
        rows = batch.weighted(args[0])
        hessians[layer] = hessians.get(layer, 0) + products(rows, rows)

    for batch in progress(batches, "Gathering statistics", "batch"):
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(partial(gather, batch)))
            run_without_head(model, batch)
    return hessians
