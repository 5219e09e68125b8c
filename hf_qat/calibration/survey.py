"""A first look at a float block: what its layers receive, and which of their outputs matter."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.batches import leading
from hf_qat.calibration.block import Block
from hf_qat.calibration.fisher import output_gradients
from hf_qat.calibration.probes import input_groups, watching_inputs
from hf_qat.calibration.products import Gram, add_to
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import TrainableLayer

_TOKENS = 12_288


@dataclass(frozen=True)
class Survey:
    """Its matrices are large, so the step that needs one last takes it out."""

    groups: list[list[TrainableLayer]]
    """The layers in the order of their calls. Those that read one tensor form a group."""
    input_products: dict[TrainableLayer, Tensor]
    """Under the first layer of each group."""
    input_peaks: dict[TrainableLayer, Tensor]
    fishers: dict[TrainableLayer, Tensor]
    negated: set[TrainableLayer] = field(default_factory=set)
    """The layers whose inputs' signs a fold has chosen."""


def survey_block(block: Block, generator: torch.Generator) -> Survey:
    """Noise shaped by the block's metric, sent back through it, stands in for the whole model's gradients."""
    inputs: dict[TrainableLayer, Gram] = {}
    peaks: dict[TrainableLayer, Tensor] = {}
    fishers: dict[TrainableLayer, Gram] = {}

    def take_inputs(index: int, layer: TrainableLayer, rows: Tensor) -> None:
        rows = rows * block.batches[index].root_weights(rows).gt(0).unsqueeze(-1)
        add_to(inputs, layer, rows)
        if layer.scheme.activations and len(rows):
            peaks[layer] = rows.float().abs().amax(0).clamp_min(peaks.get(layer, 0))

    def run(index: int) -> tuple[Tensor, Tensor]:
        outputs = block.original.run(index).flatten(0, -2)
        noise = torch.randn(outputs.shape, generator=generator).to(outputs.device)
        sizes = outputs.detach().float().square().mean(-1).sqrt()
        counts = block.batches[index].root_weights(outputs).gt(0) & (sizes > 0)
        return outputs, (noise @ block.metric.T) * sizes.reciprocal().where(counts, 0).unsqueeze(-1)

    with unquantized(block.layers):
        dense = [module for module in block.dense_modules if isinstance(module, TrainableLayer)]
        groups = input_groups(partial(block.original.run, 0), dense)
        called = [layer for group in groups for layer in group]
        for index in range(len(leading(block.batches, _TOKENS))):
            with watching_inputs([group[0] for group in groups], partial(take_inputs, index)):
                output_gradients(called, partial(run, index), partial(add_to, fishers, rough=True))
    ranks.add_up(each.upper for each in (*inputs.values(), *fishers.values()))
    ranks.take_largest(peaks.values())
    return Survey(groups, _matrices(inputs), peaks, _matrices(fishers))


def _matrices(sums: dict[TrainableLayer, Gram]) -> dict[TrainableLayer, Tensor]:
    return {layer: each.matrix() for layer, each in sums.items()}
