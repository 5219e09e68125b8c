"""One block with its calibration data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from hf_qat.calibration.batches import Batch
from hf_qat.calibration.stacks import Call
from hf_qat.calibration.stream import Stream
from hf_qat.layers.base import find_layers
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.trainable import TrainableLayer


@dataclass(frozen=True)
class Side:
    """What a block receives in one of the two models: the float one, or the one quantized so far."""

    calls: Sequence[Call]
    inputs: Stream

    def run(self, index: int) -> Tensor:
        return self.calls[index](self.inputs[index])

    def outputs(self) -> Stream:
        return Stream(map(self.run, range(len(self.calls))))


@dataclass(frozen=True)
class Block:
    module: nn.Module
    batches: Sequence[Batch]
    original: Side
    quantized: Side
    targets: Stream
    """The float block's outputs in the float model."""
    metric: Tensor
    """An error e in the output costs about |e @ metric|^2."""

    @cached_property
    def layers(self) -> list[TrainableLayer]:
        return list(find_layers(self.module, TrainableLayer).values())

    @cached_property
    def dense_modules(self) -> list[nn.Module]:
        """All but the routed experts, which are too many to run the block for each."""
        routed = expert_parts(self.module)
        return [module for module in self.module.modules() if module not in routed]
