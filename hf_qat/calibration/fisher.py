"""Which errors in a module's output move the model's predictions: the Fisher information."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch
from hf_qat.calibration.products import Gram, add_to
from hf_qat.calibration.stacks import hidden_states, recomputing, wrapped
from hf_qat.calibration.statistics import cholesky, trimmed
from hf_qat.calibration.stream import Stream
from hf_qat.data.sampler import draw
from hf_qat.kernels.device import computing_in
from hf_qat.layers.paging import is_paged
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.log import progress

Module = TypeVar("Module", bound=nn.Module)
_METRIC_DAMPING = 0.1


def output_gradients(
    modules: Iterable[Module],
    run: Callable[[], tuple[Tensor, Tensor] | None],
    take: Callable[[Module, Tensor], None],
) -> None:
    """Gives `take` each module's trimmed output gradient. `run` returns an output and its gradient."""
    anchor = torch.zeros((), requires_grad=True)

    def hand_over(module: Module, gradient: Tensor) -> None:
        if isinstance(module, TrainableLayer):  # a grouped layer hands its outputs on in groups
            gradient = gradient.reshape(-1, len(module.matrix))
        take(module, trimmed(gradient))

    def watch(module: Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():  # as in the indexer of sparse attention
            return None
        watched = hidden_states(output) + anchor
        watched.register_hook(partial(hand_over, module))
        return watched if isinstance(output, Tensor) else type(output)((watched, *output[1:]))

    with ExitStack() as hooks, torch.enable_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_hook(watch))
        if (result := run()) is not None and result[0].requires_grad:
            torch.autograd.grad(result[0], anchor, result[1].to(result[0].dtype), allow_unused=True)


def prediction_gradients(
    model: PreTrainedModel,
    modules: Sequence[Module],
    batches: Sequence[Batch],
    take: Callable[[Module, Tensor], None],
) -> None:
    """The gradients of the loss on labels drawn from the model itself. A model without logits has none."""
    generator = torch.Generator().manual_seed(ranks.index())

    def run(batch: Batch) -> tuple[Tensor, Tensor] | None:
        logits = getattr(model(**batch.inputs), "logits", None)
        if not isinstance(logits, Tensor) or logits.shape[-1] < 2:
            return None
        logits = logits.flatten(0, -2)
        gradient = logits.detach().softmax(-1, dtype=torch.float32)
        labels = draw(gradient, torch.rand(len(logits), 1, generator=generator).to(logits.device))
        gradient[torch.arange(len(logits)), labels] -= 1
        return logits, gradient.mul_(batch.root_weights(logits).gt(0).unsqueeze(-1))

    for batch in progress(batches, "Finding the errors that matter", "batch"):
        output_gradients(modules, partial(run, batch), take)


def sparing_memory(model: PreTrainedModel, blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Inside, a model that was made to take little memory keeps no activations for a backward pass."""
    is_frozen = any(layer.has_frozen_base for layer in trainable_layers(model).values())
    return wrapped(blocks if is_frozen or any(map(is_paged, blocks)) else [], recomputing)


def block_metrics(
    model: PreTrainedModel, blocks: Sequence[nn.Module], batches: Sequence[Batch]
) -> dict[nn.Module, Callable[[], Tensor]]:
    """For each block, a way to read an M such that an error e in its output costs about |e @ M|^2."""
    sums: dict[nn.Module, Gram] = {}

    def take(block: nn.Module, rows: Tensor) -> None:
        add_to(sums, block, rows, rough=True)

    if blocks:
        with sparing_memory(model, blocks):
            prediction_gradients(model, blocks, batches, take)
    ranks.add_up(each.upper for each in sums.values())
    measured = list(sums)
    with computing_in(torch.float32, model.device):
        metrics = Stream(
            cholesky(damped_fisher(sums.pop(block).matrix(), _METRIC_DAMPING)) for block in measured
        )
    return {block: partial(metrics.__getitem__, index) for index, block in enumerate(measured)}


def damped_fisher(fisher: Tensor, share: float) -> Tensor:
    """With a mean diagonal near 1. A few thousand tokens give its other entries only roughly."""
    mean = fisher.diagonal().mean()
    if not (mean > 0 and fisher.sum().isfinite()):
        return torch.eye(len(fisher), device=fisher.device)
    damped = fisher / mean
    damped.diagonal().mul_(1 + share).add_(1e-3)
    return damped
