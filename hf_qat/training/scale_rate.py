"""The scales' own learning rate, under an optimizer that does not know of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_qat.errors import QATError
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.training.rates import default_scale_rate, fine_tuning_scale_rate, scales_share


@dataclass(frozen=True)
class _Scales:
    gain: Tensor
    layer: TrainableLayer
    peak: float
    """The rate of its parameter group."""
    is_chosen: bool
    """The user has given the scales a group with a rate of its own."""

    def ratio(self, rate: float) -> float:
        if self.peak <= 0 < rate:
            raise QATError("The scales cannot learn at learning_rate=0: use a positive rate.")
        return rate / self.peak if rate else 0.0


class ScaleRate:
    """Stretches each update of the scales to what a parameter group with their rate would have got.

    A real group cannot be added once Trainer has built its scheduler, and would break resuming.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        layers = {id(gain): layer for layer in trainable_layers(model).values() for gain in layer.gains}
        self._scales: list[_Scales] = []
        self._ratios: list[tuple[Tensor, float]] = []
        self._before: list[Tensor] = []
        groups = optimizer.param_groups
        peaks = [float(group.get("initial_lr", optimizer.defaults.get("lr")) or 0) for group in groups]
        for group, peak in zip(groups, peaks, strict=True):
            gains = [each for each in group["params"] if id(each) in layers]
            is_chosen = len(gains) == len(group["params"]) and len(set(peaks)) > 1
            self._scales += [_Scales(gain, layers[id(gain)], peak, is_chosen) for gain in gains]

    def set(self, rate: float) -> None:
        self._ratios = [(each.gain, each.ratio(rate)) for each in self._scales]

    def suit_distillation(self) -> None:
        self._set_defaults(lambda each: default_scale_rate(each.layer.grid))

    def measure_share(self, steps: int) -> float:
        return scales_share(((each.layer, each.peak) for each in self._scales), steps)

    def suit_fine_tuning(self, steps: int, share: float) -> None:
        self._set_defaults(lambda each: fine_tuning_scale_rate(each.layer, each.peak, steps, share))

    def _set_defaults(self, rate: Callable[[_Scales], float]) -> None:
        self._ratios = [(each.gain, each.ratio(rate(each))) for each in self._scales if not each.is_chosen]

    def before_step(self) -> None:
        self._before = [gain.detach().clone() for gain, _ in self._ratios]

    @torch.no_grad()
    def after_step(self) -> None:
        for (gain, ratio), before in zip(self._ratios, self._before, strict=True):
            gain.sub_(before).mul_(ratio).add_(before)
        self._before = []
