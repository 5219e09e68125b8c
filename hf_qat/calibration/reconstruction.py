"""Block reconstruction (BRECQ, Li et al. 2021; AutoRound, Cheng et al. 2024; EfficientQAT, Chen et al. 2024).

Gradient descent on a block's codes, scales, norms and biases brings its output towards the float block's.
Unlike GPTQ, which takes one layer at a time, it sees through attention and gating.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.block import Block
from hf_qat.calibration.dither import LARGEST_OFFSET
from hf_qat.calibration.gptq import AMPLE_TOKENS, weights_at_once
from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.levels import Levels
from hf_qat.kernels.device import ambient_dtype
from hf_qat.layers.states import standing_in
from hf_qat.layers.trainable import TrainableLayer

_CODE_RATE = 0.02
"""The codes' learning rate, in positions: from one level of the grid to the next is 1."""
_CODE_BETAS = 0.5, 0.99
"""With little momentum, a code that has changed for the worse changes back at once."""
_LEVEL_DECAY = 0.15
"""Times the rate, how much of its offset from its level a position loses in each update."""
_OUTERMOST_LEVEL_RATE = 0.008
"""For the scales, by how many positions they move the outermost level."""
_LARGEST_BOOST = 2.0
_CHECKED_BATCHES = 4


def default_passes(grids: Iterable[Grid], tokens: int) -> int:
    """A pass adds a third to a half to the time, so the grids that lose the most get the most."""
    by_bits = {2: 6, 3: 3, 4: int(tokens >= AMPLE_TOKENS)}
    return max(2 if grid.has_coarse_scales else by_bits.get(grid.bits, 0) for grid in grids)


def reconstruct(block: Block, passes: int) -> None:
    """Runs Adam over the batches `passes` times, and leaves the block as it was unless its error falls."""
    weights = [_LearnedWeights(layers) for layers in _joinable(block.layers)]
    vectors = [p for p in block.module.parameters() if p.ndim == 1 and p.requires_grad]
    originals = [vector.detach().clone() for vector in vectors]
    checked = range(min(_CHECKED_BATCHES, len(block.batches)))

    def error(index: int) -> Tensor:
        with standing_in({layer: weight for each in weights for layer, weight in each.by_layer()}):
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
    gain_rates = {each: _OUTERMOST_LEVEL_RATE / each.grid.levels.reach for each in weights}
    optimizer = torch.optim.Adam(
        [
            {"params": [each.positions for each in weights], "lr": _CODE_RATE, "betas": _CODE_BETAS},
            *({"params": [gain], "lr": rate} for each, rate in gain_rates.items() for gain in each.gains),
            *({"params": [v], "lr": max(gain_rates.values()) * float(v.abs().median())} for v in vectors),
        ],
        betas=(0.9, 0.99),
        eps=1e-12,
        fused=True,
    )
    boost = min(ranks.count() ** 0.5, _LARGEST_BOOST)  # for fewer steps on larger batches
    order = torch.cat([torch.randperm(len(block.batches), generator=block.generator) for _ in range(passes)])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: boost * (1 - step / len(order)))
    for index in order.tolist():
        if not take_step(optimizer, partial(error, index)):  # a reversible block keeps no graph
            return
        decay = _LEVEL_DECAY * optimizer.param_groups[0]["lr"]
        schedule.step()
        for each in weights:
            each.positions.lerp_(each.positions.round(), decay).clamp_(*each.limits)

    if checked_error() < before:
        for each in weights:
            each.store()
    else:
        for vector, original in zip(vectors, originals, strict=True):
            vector.copy_(original)


def take_step(optimizer: torch.optim.Optimizer, loss_of: Callable[[], Tensor]) -> bool:
    """One update on the sum of all ranks' losses, if they have gradients. It sets off no hook of DDP."""
    learned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with torch.enable_grad():
        if not (loss := loss_of()).requires_grad:
            return False
        gradients = torch.autograd.grad(loss, learned, materialize_grads=True)
    ranks.add_up(gradients)
    for parameter, gradient in zip(learned, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    optimizer.zero_grad()
    return True


def _joinable(layers: Sequence[TrainableLayer]) -> Iterator[list[TrainableLayer]]:
    """Runs of small layers that have one width and grid. Experts would otherwise take thousands of calls."""
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.grid, layer.matrix.shape[1]].append(layer)
    device = layers[0].latent.device
    room = 0 if device.type == "cpu" else weights_at_once(device)
    for found in alike.values():
        yield from ranks.buckets(found, lambda layer: layer.latent.numel(), room)


class _LearnedWeights:
    """Layers' rows as positions on their grid, less any zero point, so that one rate suits every group."""

    def __init__(self, layers: Sequence[TrainableLayer]) -> None:
        self._layers, self._rows, self.grid = layers, [len(each.matrix) for each in layers], layers[0].grid
        by_field = zip(*(layer.params for layer in layers), strict=True)
        self._frozen = GridParams._make(None if parts[0] is None else torch.cat(parts) for parts in by_field)
        matrix, levels = torch.cat([layer.matrix for layer in layers]), self.grid.levels
        weight, scales = self.grid.rounding_scales(self._frozen).by_group(matrix.contiguous())
        shift: Any = 0 if scales.zero is None else scales.zero
        self.limits = levels.min_code - 0.49 - shift, levels.max_code + 0.49 - shift
        self.positions = levels.position(scales.in_steps(weight)).clamp_(*self.limits).requires_grad_()
        self._signs = scales.step.sign() if (scales.step < 0).any() else None
        learned = [name for name, spec in self.grid.specs.items() if spec.is_learned]
        self._gains = {
            name: torch.zeros_like(getattr(self._frozen, name), requires_grad=True) for name in learned
        }
        self.gains = list(self._gains.values())

    def by_layer(self) -> Iterator[tuple[TrainableLayer, Tensor]]:
        levels, step, offset, _ = self.grid.scales(self._params())
        weight = _FromPositions.apply(
            self.positions, step, offset, levels, self._signs, ambient_dtype(step.device)
        )
        # The backward pass of a split copies the gradient.
        return zip(self._layers, weight.split(self._rows) if len(self._rows) > 1 else [weight], strict=True)

    def store(self) -> None:
        params, start = self._params(), 0
        # Descent leaves many weights on the edge between two codes, where any later update would flip them.
        codes = self.positions.round()
        positions = codes + (self.positions - codes).clamp_(-LARGEST_OFFSET, LARGEST_OFFSET)
        scales = self.grid.rounding_scales(params).map(lambda each: each.unsqueeze(-1))
        matrices = scales.from_steps(scales.levels.value(positions)).flatten(-2).split(self._rows)
        for layer, matrix in zip(self._layers, matrices, strict=True):
            layer.matrix.copy_(matrix)
            layer.set_grid(params.map(itemgetter(slice(start, start := start + len(matrix)))))

    def _params(self) -> GridParams:
        return self.grid.with_gains(self._frozen, self._gains.get("scale"), self._gains.get("minimum"))


class _FromPositions(torch.autograd.Function):
    """The weight for positions within their limits. Its gradient reaches them up to a positive factor."""

    @staticmethod
    def forward(
        ctx: Any,
        positions: Tensor,
        step: Tensor,
        offset: Tensor | None,
        levels: Levels,
        signs: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.levels, ctx.signs = levels.of_codes(positions.round()).to(dtype), signs
        weight = ctx.levels * step.to(dtype).unsqueeze(-1)
        return (weight if offset is None else weight.sub_(offset.unsqueeze(-1))).flatten(-2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, (_, needs_step, needs_offset, *_) = grad.contiguous().view_as(ctx.levels), ctx.needs_input_grad
        position_grad = grad.float() if ctx.signs is None else grad * ctx.signs
        step_grad = (grad * ctx.levels).sum(-1).float() if needs_step else None
        offset_grad = -grad.sum(-1).float() if needs_offset else None
        return position_grad, step_grad, offset_grad, None, None, None
