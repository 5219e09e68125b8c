"""Calibrates the layers outside any stack of blocks: embeddings, heads and the like."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch
from hf_qat.calibration.probes import watching_inputs
from hf_qat.calibration.rounding import Compensation, round_layer
from hf_qat.calibration.stacks import run_without_head
from hf_qat.calibration.statistics import InputStatistics
from hf_qat.kernels.device import computing_in, release_freed_memory, working_memory
from hf_qat.layers.base import PROJECTIONS
from hf_qat.layers.states import editable
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import progress


def round_loose(model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]) -> None:
    """A tied table is rounded for its use as the head, where its errors do the most harm."""
    by_weight = {
        id(layer.latent): layer for layer in sorted(layers, key=lambda x: isinstance(x, PROJECTIONS))
    }
    projections = [layer for layer in by_weight.values() if isinstance(layer, PROJECTIONS)]
    for layer, inputs in gather_compensations(model, projections, batches):
        with computing_in(torch.float32, model.device), editable([layer]):
            round_layer(layer, layer.matrix, inputs)
    for layer in by_weight.values():
        if not isinstance(layer, PROJECTIONS):
            with editable([layer]):
                round_layer(layer, layer.matrix)


def gather_compensations(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> Iterator[tuple[TrainableLayer, Compensation | None]]:
    """For each layer's inputs, from as many passes of the whole model as memory requires."""
    for run in _runs_within(layers, min(ranks.gathered(working_memory(model.device) // 2))):
        gathered = _gather(model, run, batches)
        for layer in list(gathered):
            release_freed_memory()
            statistics = gathered.pop(layer)
            yield layer, Compensation(statistics.damped()) if statistics.is_usable else None


def _runs_within(layers: Sequence[TrainableLayer], room: int) -> list[list[TrainableLayer]]:
    """Runs of layers whose Hessians fit in `room` bytes together."""
    runs: list[list[TrainableLayer]] = []
    left = 0
    for layer in layers:
        if (size := 4 * layer.matrix.shape[1] ** 2) > left:
            runs.append([])
            left = room
        runs[-1].append(layer)
        left -= size
    return runs


def _gather(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> dict[TrainableLayer, InputStatistics]:
    gathered = {layer: InputStatistics(layer.matrix.shape[1], layer.matrix.device) for layer in layers}

    def take(batch: Batch, layer: TrainableLayer, rows: Tensor) -> None:
        if len(rows):
            gathered[layer].add(rows, batch.root_weights(rows))

    for batch in progress(batches, "Gathering statistics", "batch"):
        with watching_inputs(layers, partial(take, batch)):
            run_without_head(model, batch)
    for statistics in gathered.values():
        statistics.add_other_ranks()
    return gathered
