"""What a calibration step works on: one block, its inputs and targets, and its statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.calibration.activation_cache import ActivationCache
from hf_qat.calibration.batches import Batch, leading, total_tokens
from hf_qat.calibration.block_fisher import BlockFishers
from hf_qat.calibration.hessian import Gram, add_to
from hf_qat.calibration.hooks import watching_inputs
from hf_qat.calibration.reuse import RecordedInputs
from hf_qat.calibration.stacks import Replay
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import find_layers
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.states import float_weights, standing_in
from hf_qat.layers.trainable import TrainableLayer

_STATISTICS_SHARE = 1 / 6
_FEWEST_STATISTICS_TOKENS, _MOST_STATISTICS_TOKENS = 6144, 12_288


@dataclass(frozen=True)
class BlockStatistics:
    """The statistics of a float block's dense layers. The last step to need a matrix takes it out."""

    hessians: dict[TrainableLayer, Tensor]
    """The Hessian of each group's inputs, under its first layer."""
    peaks: dict[TrainableLayer, Tensor]
    """The largest size of each of those inputs, where activations are quantized."""
    fishers: dict[TrainableLayer, Tensor]
    """The Fisher matrix of each layer's outputs."""
    negated: set[TrainableLayer] = field(default_factory=set)
    """The layers whose inputs' signs channel scaling has chosen."""


@dataclass(frozen=True)
class Block:
    name: str
    module: nn.Module
    groups: list[list[TrainableLayer]]
    """Its dense layers in the order of their calls. Those that read one tensor form a group."""
    batches: Sequence[Batch]
    original: Replay
    """Runs the block on the inputs that it gets in the float model."""
    quantized: Replay
    """Runs it on those that it gets in the model quantized so far."""
    targets: ActivationCache
    """The float block's outputs in the float model."""
    float_inputs: RecordedInputs
    """What some of the groups read there."""
    metric: Tensor
    """The root of the Fisher matrix: an error e in the block's output costs about |e @ metric|^2."""
    generator: torch.Generator
    """The only source of random numbers for the steps."""
    may_scale_channels: bool

    @cached_property
    def layers(self) -> list[TrainableLayer]:
        return list(find_layers(self.module, TrainableLayer).values())

    @cached_property
    def statistics(self) -> BlockStatistics:
        """Gathered when a step first asks, in the precision then in force, and shared with later steps."""
        hessians: dict[TrainableLayer, Gram] = {}
        fishers = BlockFishers(self.groups, self.metric, self.generator)
        peaks: dict[TrainableLayer, Tensor] = {}

        def take_inputs(index: int, layer: TrainableLayer, inputs: Tensor) -> None:
            inputs = inputs * self.batches[index].root_weights(inputs).gt(0).unsqueeze(-1)
            add_to(hessians, layer, inputs)
            if layer.scheme.activations and len(inputs):
                peaks[layer] = inputs.float().abs().amax(0).clamp_min(peaks.get(layer, 0))

        share = int(_STATISTICS_SHARE * total_tokens(self.batches))
        tokens = min(max(share, _FEWEST_STATISTICS_TOKENS), _MOST_STATISTICS_TOKENS)
        with standing_in(float_weights(self.layers)):
            for index in range(len(leading(self.batches, tokens))):
                with watching_inputs([group[0] for group in self.groups], partial(take_inputs, index)):
                    fishers.add(partial(self.original.run, index), self.batches[index].root_weights)
        ranks.add_up(each.upper for each in hessians.values())
        ranks.take_largest(peaks.values())
        release_freed_memory()
        matrices = {layer: each.matrix() for layer, each in hessians.items()}
        return BlockStatistics(matrices, peaks, fishers.matrices())


Step = Callable[[Block], None]
"""A method that changes a block's weights in place. Calibration runs a list of them on each block.

It may change what the layers read only by factors on channels, which it records with `note_scaling`.
"""


def dense_modules(block: nn.Module) -> list[nn.Module]:
    """All modules but the routed experts, which are too many to run the block for each."""
    routed = expert_parts(block)
    return [module for module in block.modules() if module not in routed]


def working_bytes(weights: float, widest: int, reconstructs: bool = True) -> int:
    """What GPTQ or reconstruction holds for a block of so many weights, whose longest side is `widest`."""
    return int(max(12 * weights + 20 * widest**2, 28 * weights if reconstructs else 0))
