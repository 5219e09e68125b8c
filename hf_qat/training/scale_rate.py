"""The scales' own learning rate, under an optimizer that does not know of it."""

import torch
from torch import Tensor, nn

from hf_qat.errors import QATError
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.training.rates import default_scale_rate, fine_tuning_scale_rate


class ScaleRate:
    """Stretches each update of the scales to what a parameter group with `rate` would have got.

    A real group cannot be added once Trainer has built its scheduler, and would break resuming.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, rate: float | None) -> None:
        layers = {id(layer.scale_log_gain): layer for layer in trainable_layers(model).values()}
        self._peaks: list[tuple[Tensor, TrainableLayer, float]] = []
        self._ratios: list[tuple[Tensor, float]] = []
        self._before: list[Tensor] = []
        for group in optimizer.param_groups:
            peak = float(group.get("initial_lr", optimizer.defaults.get("lr")) or 0)
            for parameter in group["params"]:
                if (layer := layers.get(id(parameter))) is not None:
                    wanted = default_scale_rate(layer.scheme) if rate is None else rate
                    if peak <= 0 < wanted:
                        raise QATError("The scales cannot learn at learning_rate=0: use a positive rate.")
                    self._ratios.append((parameter, wanted / peak if wanted else 0.0))
                    self._peaks.append((parameter, layer, peak))

    def suit_fine_tuning(self, steps: int) -> None:
        """Replaces the default rates. They depend on the grid, so calibration comes first."""
        self._ratios = [
            (gain, fine_tuning_scale_rate(layer, peak, steps) / peak) for gain, layer, peak in self._peaks
        ]

    def before_step(self) -> None:
        self._before = [gain.detach().clone() for gain, _ in self._ratios]

    @torch.no_grad()
    def after_step(self) -> None:
        for (gain, ratio), before in zip(self._ratios, self._before, strict=True):
            gain.sub_(before).mul_(ratio).add_(before)
        self._before = []
