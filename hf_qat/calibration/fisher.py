"""The Fisher information F at a module's output: a small error e there adds a KL of `e @ F @ e / 2`.

F is the covariance of the gradients that come back from suitable noise on the logits.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.activation_cache import ActivationCache, Room
from hf_qat.calibration.batches import Batch
from hf_qat.calibration.hessian import Gram, add_to, capping, cholesky
from hf_qat.calibration.hooks import Watcher, backpropagate
from hf_qat.calibration.stacks import recomputing, wrapped
from hf_qat.data.sampler import draw
from hf_qat.kernels.device import generator_for, in_full_precision
from hf_qat.layers.base import find_layers
from hf_qat.layers.offloading import is_offloaded
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import progress

_METRIC_DAMPING = 0.1


def label_noise(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """The cross-entropy's gradient for labels that are sampled from the model itself. Works in place."""
    points = torch.rand(len(probabilities), 1, generator=generator).to(probabilities.device)
    probabilities[torch.arange(len(probabilities)), draw(probabilities, points)] -= 1
    return probabilities


def sign_noise(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Noise of the same covariance from a random sign for each logit. No rare label can dominate it."""
    source = generator_for(probabilities.device, generator)
    signs = (
        torch.empty(probabilities.shape, device=source.device).bernoulli_(generator=source).mul_(2).sub_(1)
    )
    noise = signs.to(probabilities).mul_(probabilities.sqrt())
    return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))


def fisher_gradients(
    model: PreTrainedModel,
    blocks: Sequence[nn.Module],
    modules: Iterable[nn.Module],
    batches: Sequence[Batch],
    watch: Watcher,
    noise: Callable[[Tensor, torch.Generator], Tensor] = label_noise,
) -> None:
    """Sends noise on each batch's logits back to the outputs of `modules`. Without logits, none arrives."""
    generator = torch.Generator().manual_seed(ranks.index())

    def run(batch: Batch) -> tuple[Tensor, Tensor] | None:
        logits = getattr(model(**batch.inputs), "logits", None)
        if not isinstance(logits, Tensor) or logits.shape[-1] < 2:
            return None
        logits = logits.flatten(0, -2)
        gradient = noise(logits.detach().softmax(-1, dtype=torch.float32), generator)
        return logits, gradient.mul_(batch.root_weights(logits).gt(0).unsqueeze(-1))

    # A model that was loaded to take little memory keeps no activations for the backward pass.
    is_frozen = any(layer.has_frozen_base for layer in find_layers(model, TrainableLayer).values())
    with wrapped(blocks if is_frozen or any(map(is_offloaded, blocks)) else [], recomputing):
        for batch in progress(batches, "Estimating the Fisher information", "batch"):
            backpropagate(modules, partial(run, batch), watch)


def trimmed(module: nn.Module, gradient: Tensor) -> Tensor:
    """An output's gradient as `[tokens, width]`, with the largest 1% of tokens shrunk to the next's size."""
    if isinstance(module, TrainableLayer):  # a grouped layer hands its outputs on in groups
        gradient = gradient.reshape(-1, output_width(module))
    vectors = gradient.flatten(0, -2).to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
    norms = vectors.norm(dim=-1)
    return vectors.mul_(capping(norms, norms.quantile(0.99)).unsqueeze(-1))


def output_width(layer: TrainableLayer) -> int:
    return layer.matrix.shape[1 if isinstance(layer, nn.Embedding) else 0]


def summing_into(fishers: dict[Any, Gram]) -> Watcher:
    """A watcher that sums each module's Fisher matrix."""
    return lambda module, *_: lambda gradient: add_to(fishers, module, trimmed(module, gradient), rough=True)


def block_metrics(
    model: PreTrainedModel, blocks: Sequence[nn.Module], batches: Sequence[Batch]
) -> dict[nn.Module, Callable[[], Tensor]]:
    """For each block, a function that reads M, the Cholesky factor of the Fisher matrix at its output."""
    fishers: dict[nn.Module, Gram] = {}
    if blocks:
        fisher_gradients(model, blocks, blocks, batches, summing_into(fishers))
    ranks.add_up(each.upper for each in fishers.values())
    measured = list(fishers)
    with in_full_precision(model.device):
        metrics = ActivationCache(
            (cholesky(damped_fisher(fishers.pop(block).matrix(), _METRIC_DAMPING)) for block in measured),
            Room.beside(0, model.device)._replace(device=0),  # each is read once
        )
    return {block: partial(metrics.__getitem__, index) for index, block in enumerate(measured)}


def damped_fisher(fisher: Tensor, share: float) -> Tensor:
    """Scaled to a mean diagonal near 1, and damped: a few thousand tokens give the rest only roughly."""
    mean = fisher.diagonal().mean()
    if not (mean > 0 and fisher.sum().isfinite()):
        return torch.eye(len(fisher), device=fisher.device)
    damped = fisher / mean
    damped.diagonal().mul_(1 + share).add_(1e-3)
    return damped
