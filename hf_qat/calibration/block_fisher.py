"""The Fisher matrix at the outputs of each layer in a block, from the metric at the block's own.

Noise that is shaped by the metric, and sent back through the block, samples them all. But the matrices of an
MLP are about as wide as there are tokens, and feeding errors back by a sample of one mostly follows chance.
For those the mean over all noise has a closed form:

- A layer that adds to the residual stream has the block's own matrix.
- If a layer's outputs reach the next layer element by element, with slopes J, then its matrix is
  `(J.T @ J) * (W.T @ F @ W)`, for that next layer's weight W and matrix F.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.fisher import trimmed
from hf_qat.calibration.hessian import Gram, add_to
from hf_qat.calibration.hooks import backpropagate, hooked
from hf_qat.kernels.device import generator_for, in_full_precision
from hf_qat.kernels.products import matmul
from hf_qat.layers.trainable import TrainableLayer


class BlockFishers:
    """Sums over batches. `groups` are a block's, so an MLP's layers are the last two of them."""

    def __init__(
        self, groups: Sequence[list[TrainableLayer]], metric: Tensor, generator: torch.Generator
    ) -> None:
        self._layers = [layer for group in groups for layer in group]
        self._metric, self._generator = metric, generator
        self._last = groups[-1][0] if len(groups) > 1 and len(groups[-1]) == 1 else None
        self._feeding = list(groups[-2]) if self._last else []
        """The layers whose outputs reach the last one element by element, as far as is known."""
        self._adds_to_residual = self._is_first_batch = True
        self._sums: dict[TrainableLayer, Gram] = {}
        self._total_weight = metric.new_zeros(1)

    def add(self, run: Callable[[], Tensor], root_weights: Callable[[Tensor], Tensor]) -> None:
        """`run` gives the block's outputs for a batch, and `root_weights` is that batch's."""
        noise = torch.empty(0)

        def send_noise() -> tuple[Tensor, Tensor]:
            nonlocal noise
            outputs, ends = self._watched(run)
            sizes = outputs.detach().float().square().mean(-1).sqrt()
            weights = sizes.reciprocal().where(root_weights(outputs).gt(0) & (sizes > 0), 0).unsqueeze(-1)
            self._total_weight += weights.square().sum()
            self._add_slopes(ends, weights)
            source = generator_for(outputs.device, self._generator)
            noise = torch.randn(outputs.shape, generator=source, device=source.device).to(outputs.device)
            noise = (noise @ self._metric.T) * weights
            return outputs, (noise := noise.to(outputs.dtype))

        def take(layer: TrainableLayer, gradient: Tensor) -> None:
            if layer is self._last and self._is_first_batch:
                self._adds_to_residual = torch.equal(gradient.flatten(), noise.flatten().to(gradient))
            if layer not in self._feeding:
                add_to(self._sums, layer, trimmed(layer, gradient), rough=True)

        backpropagate(self._layers, send_noise, lambda layer, *_: partial(take, layer))
        self._is_first_batch = False

    def matrices(self) -> dict[TrainableLayer, Tensor]:
        """Over all ranks, which must all call it."""
        sums = [self._sums[layer].upper for layer in self._layers if layer in self._sums]
        ranks.add_up([*sums, self._total_weight])
        found = {layer: each.matrix() for layer, each in self._sums.items()}
        if self._last is None or self._last not in found:
            return {layer: each for layer, each in found.items() if layer not in self._feeding}
        with in_full_precision(self._metric.device):
            if all(ranks.gathered(self._adds_to_residual)):
                found[self._last] = matmul(self._metric, self._metric.T).mul_(self._total_weight)
            if not self._feeding:
                return found
            weight = self._last.float_weight()
            ahead = matmul(weight.T, matmul(found[self._last], weight)).div_(self._total_weight)
        for layer in self._feeding:
            parts = len(layer.matrix) // len(ahead)  # two where gate and up are fused
            found[layer].view(parts, len(ahead), parts, len(ahead)).mul_(ahead.unsqueeze(1))
        return found

    def _watched(self, run: Callable[[], Tensor]) -> tuple[Tensor, dict[TrainableLayer, Tensor]]:
        """The block's outputs, with those of the feeding layers and the last layer's inputs."""
        ends: dict[TrainableLayer, Tensor] = {}

        def keep(layer: TrainableLayer, args: tuple[Tensor, ...], kwargs: object, output: Tensor) -> Any:
            # A gradient that stops at a view does not set off the hooks of the tensor behind it.
            ends[layer] = args[0] if layer is self._last else (output := output.view_as(output))
            return output

        with hooked([*self._feeding, self._last] if self._feeding and self._last else [], keep, after=True):
            return run().flatten(0, -2), ends

    def _add_slopes(self, ends: dict[TrainableLayer, Tensor], weights: Tensor) -> None:
        def slopes(factors: Tensor) -> Sequence[Tensor]:
            outputs, sent = [ends[layer] for layer in self._feeding], factors.to(inputs).expand(-1, width)
            found = torch.autograd.grad(
                inputs, outputs, sent.reshape(inputs.shape), retain_graph=True, materialize_grads=True
            )
            return [each.reshape(len(weights), -1, width) for each in found]

        if not self._feeding or self._last is None:
            return
        inputs, width = ends.get(self._last, weights), self._last.matrix.shape[1]
        fits = len(ends) > len(self._feeding) and all(each.requires_grad for each in ends.values())
        fits = fits and inputs.numel() == len(weights) * width
        fits = fits and all(each.numel() in (inputs.numel(), 2 * inputs.numel()) for each in ends.values())
        found = slopes(weights) if fits else []
        if self._is_first_batch:
            signs = torch.randint(2, (len(weights), width), generator=torch.Generator().manual_seed(0))
            signs = (2 * signs - 1).to(inputs)
            fits = fits and all(
                plain.any() and torch.equal(plain * signs.unsqueeze(1), signed)
                for plain, signed in zip(found, slopes(weights * signs), strict=True)
            )
            if not all(ranks.gathered(bool(fits))):
                self._feeding = []
        for layer, each in zip(self._feeding, found, strict=False):
            add_to(self._sums, layer, trimmed(layer, each), rough=True)
