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
    for part in _in_parts(projections, working_memory(model.device)):
        hessians = _hessians(model, part, batches)
        with computing_in(torch.float32, model.device):
            for layer in part:
                round_layer(layer, layer.matrix, hessians.get(layer))
    for layer in by_weight.values():
        if isinstance(layer, nn.Embedding):
            round_layer(layer, layer.matrix, None)


def _in_parts(layers: list[TrainableLayer], room: int) -> Iterator[list[TrainableLayer]]:
    """So that a part's Hessians fit in memory."""
    if layers:
        size = max(1, room // max(4 * layer.matrix.shape[1] ** 2 for layer in layers))
        yield from (layers[start : start + size] for start in range(0, len(layers), size))


def _hessians(
    model: PreTrainedModel, layers: list[TrainableLayer], batches: Sequence[Batch]
) -> dict[TrainableLayer, Tensor]:
    hessians: dict[TrainableLayer, Tensor] = {}

    def gather(batch: Batch, layer: TrainableLayer, args: tuple[Tensor, ...]) -> None:
        rows = batch.weighted(args[0])
        hessians[layer] = hessians.get(layer, 0) + products(rows, rows)

    for batch in progress(batches, "Calibrating outside the blocks", "batch"):
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(partial(gather, batch)))
            run_without_head(model, batch)
    return hessians
