"""Gradient descent on a block's codes, scales, norms and biases, towards the float block's output.

Unlike rounding layer by layer, it sees through attention and gating (as in BRECQ, Li et al. 2021, AutoRound,
Cheng et al. 2024, and EfficientQAT, Chen et al. 2024).
"""

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.block import Block
from hf_qat.grid.quantize import from_steps, learned_scale, step_limits, to_steps
from hf_qat.kernels.device import ambient_dtype
from hf_qat.layers.states import standing_in
from hf_qat.layers.trainable import TrainableLayer

_CODE_RATE = 0.003
"""In steps of the grid."""
_OUTERMOST_LEVEL_RATE = 0.008
"""The same for the scales, by how far they move the outermost level."""
_CHECKED_BATCHES = 4
_LARGEST_OFFSET = 0.48


def reconstruct(block: Block, steps: int, generator: torch.Generator) -> None:
    """Leaves the block as it was unless its error falls."""
    grids = {layer: _Grid(layer) for layer in block.layers}
    vectors = [p for p in block.module.parameters() if p.ndim == 1 and p.requires_grad]
    originals = [vector.detach().clone() for vector in vectors]
    checked = range(min(_CHECKED_BATCHES, len(block.batches)))

    def error(index: int) -> Tensor:
        with standing_in({layer: grid.weight() for layer, grid in grids.items()}):
            outputs = block.quantized.run(index).flatten(0, -2)
        targets = block.targets[index].flatten(0, -2).float()
        # Norms follow, so errors count relative to their token's size. Unsquared, no token can take over.
        relative = (outputs - targets) / targets.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-6)
        lengths = (relative @ block.metric).float().norm(dim=-1)
        return (lengths * block.batches[index].root_weights(outputs).square()).sum()

    def checked_error() -> float:
        return sum(ranks.gathered(sum(float(error(index)) for index in checked)))

    before = checked_error()
    if not 0 < before < torch.inf:
        return
    gain_rates = {grid: _OUTERMOST_LEVEL_RATE / -layer.scheme.min_code for layer, grid in grids.items()}
    optimizer = torch.optim.Adam(
        [
            {"params": [grid.steps for grid in grids.values()], "lr": _CODE_RATE},
            *({"params": [grid.log_gain], "lr": rate} for grid, rate in gain_rates.items()),
            *({"params": [v], "lr": max(gain_rates.values()) * float(v.abs().median())} for v in vectors),
        ],
        betas=(0.9, 0.99),
        eps=1e-12,
        fused=True,
    )
    boost = ranks.count() ** 0.5  # for fewer steps on larger batches
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: boost * (1 - step / steps))
    learned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index in _shuffled(len(block.batches), steps, generator):
        # Unlike backward(), this does not set off the hooks of data parallelism.
        with torch.enable_grad():
            if not (loss := error(index)).requires_grad:  # a reversible block keeps no graph
                return
            gradients = torch.autograd.grad(loss, learned, materialize_grads=True)
        ranks.add_up(gradients)
        for parameter, gradient in zip(learned, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        for grid in grids.values():
            grid.steps.clamp_(*grid.limits)

    if checked_error() < before:
        for grid in grids.values():
            grid.store()
    else:
        for vector, original in zip(vectors, originals, strict=True):
            vector.copy_(original)


class _Grid:
    """A layer's weight in steps of its grid, so that one learning rate suits every group."""

    def __init__(self, layer: TrainableLayer) -> None:
        self._layer = layer
        self.limits = step_limits(layer.zero_point, layer.scheme)
        self.steps = (
            to_steps(layer.matrix.contiguous(), layer.base_scale).clamp_(*self.limits).requires_grad_()
        )
        self.log_gain = torch.zeros_like(layer.base_scale, requires_grad=True)

    def weight(self) -> Tensor:
        scale = learned_scale(self._layer.base_scale, self.log_gain)
        return from_steps(self.steps, scale, ambient_dtype(scale.device))

    def store(self) -> None:
        scale = learned_scale(self._layer.base_scale, self.log_gain)
        self._layer.set_grid(scale, self._layer.zero_point)
        # Descent leaves many weights on the edge between two codes, where any later update would flip them.
        levels = self.steps.round()
        steps = levels + (self.steps - levels).clamp_(-_LARGEST_OFFSET, _LARGEST_OFFSET)
        self._layer.matrix.copy_((steps * scale.unsqueeze(-1)).flatten(-2))


def _shuffled(count: int, steps: int, generator: torch.Generator) -> list[int]:
    passes = [torch.randperm(count, generator=generator) for _ in range(-(-steps // count))]
    return torch.cat(passes)[:steps].tolist()
