"""How distillation learns from tokens that calibration has not seen."""

from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import TrainingArguments

from hf_qat.grids.latent import LatentState
from hf_qat.layers.base import find_blocks

MOMENTUM = 0.0
"""Adam's first beta. Under momentum, a code that has changed for the worse is slow to change back."""
_CODE_RATE, _LEVEL_DECAY = 0.006, 0.35
"""For a model that has at most _WEIGHTS_PER_TOKEN for each token of an update."""
_WEIGHTS_PER_TOKEN = 1200
_STEPS_TO_AVERAGE = 256
"""A shorter run would end before the noise of such updates has cancelled out."""
_COARSE_BITS, _COARSE_WARM_UP = 2, 0.05
"""On so coarse a grid, a few wrong codes ruin whole sequences, and Adam's first updates make many."""
_OF_THE_GRID = set(LatentState._fields) - {"weight"}


@dataclass(frozen=True)
class FreshTokens:
    """The defaults of such a run."""

    signal: float
    """Up to 1: how far one weight's gradient stands out from the noise that the others' errors add to it."""

    @classmethod
    def of(cls, model: nn.Module, args: TrainingArguments, tokens: int, length: int, replicas: int) -> Self:
        """For `tokens` in sequences of `length`. The model may be a skeleton."""
        weights = sum(
            parameter.numel()
            for block in find_blocks(model).values() or [model]
            for name, parameter in block.named_parameters()
            if name.rpartition(".")[2] not in _OF_THE_GRID
        )
        per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas * length
        steps = args.max_steps if args.max_steps > 0 else args.num_train_epochs * tokens / per_step
        return cls(min(1, _WEIGHTS_PER_TOKEN * per_step / weights) ** 0.5 * min(1, steps / _STEPS_TO_AVERAGE))

    @property
    def pace(self) -> float:
        """A factor on the learning rates of codes, scales and the embedding."""
        return (1 + self.signal) / 2

    @property
    def level_decay(self) -> float:
        return _LEVEL_DECAY * self.signal

    @property
    def code_rate(self) -> float:
        """In steps of the grid."""
        return self.pace * self.signal * _CODE_RATE


def warm_up(bits: int) -> float:
    """As a share of the run."""
    return _COARSE_WARM_UP if bits <= _COARSE_BITS else 0
