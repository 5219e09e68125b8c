"""The scales' own learning rate, under an optimizer that does not know of it."""

import torch
from torch import Tensor, nn

from hf_qat.errors import QATError
from hf_qat.layers.trainable import trainable_layers
from hf_qat.training.rates import default_scale_rate


class ScaleRate:
    """Stretches each update of the scales to what a parameter group with `rate` would have got.

    A real group cannot be added once Trainer has built its scheduler, and would break resuming.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, rate: float | None) -> None:
        rates = {
            id(layer.scale_log_gain): default_scale_rate(layer.scheme) if rate is None else rate
            for layer in trainable_layers(model).values()
        }
        self._ratios: list[tuple[Tensor, float]] = []
        self._before: list[Tensor] = []
        for group in optimizer.param_groups:
            peak = float(group.get("initial_lr", optimizer.defaults.get("lr")) or 0)
            for parameter in group["params"]:
                if (wanted := rates.get(id(parameter))) is not None:
                    if peak <= 0 < wanted:
                        raise QATError("The scales cannot learn at learning_rate=0: use a positive rate.")
                    self._ratios.append((parameter, wanted / peak if wanted else 0.0))

    def before_step(self) -> None:
        self._before = [gain.detach().clone() for gain, _ in self._ratios]

    @torch.no_grad()
    def after_step(self) -> None:
        for (gain, ratio), before in zip(self._ratios, self._before, strict=True):
            gain.sub_(before).mul_(ratio).add_(before)
        self._before = []
