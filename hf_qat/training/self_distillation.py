"""Calibrates a language model that has learned in float, and then distils it from that float self.

The task's own loss would do too, but its gradient is mostly noise. The codes stay: only scales, norms,
biases and an untied embedding learn, so it needs little memory beside the run's own optimizer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch, collect, count_tokens, is_causal_lm, leading
from hf_qat.calibration.calibrate import undisturbing
from hf_qat.calibration.reconstruction import take_step
from hf_qat.calibration.stacks import recomputing, wrapped
from hf_qat.layers.base import find_blocks
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.log import logger, progress
from hf_qat.training.kl import kl_term, summed_loss
from hf_qat.training.rates import embedding_rate, own_embedding, scale_rate

LONGEST_PASS = 3
"""In multiples of calibration's tokens."""
_CHECKED_BATCHES, _FEWEST_BATCHES, _WARM_UP = 2, 8, 3
_SCALE_BOOST = 2
"""On their rate in a long distillation."""
_VECTOR_RATE, _SMALLEST_TYPICAL_ENTRY = 1e-3, 0.02
"""The rate is in typical entries, and a bias may have started at zero."""


def calibrate_and_distil(
    model: PreTrainedModel, batches: Sequence[Any], tokens: int, learned: int, calibrate: Callable[[], None]
) -> None:
    """Runs `calibrate` on its `tokens`, then one pass over the batches after those. All ranks must call it.

    The run has learned from the first `learned` batches, and a longer run gets a longer pass.
    """
    layers = trainable_layers(model).values()
    seen = sum(ranks.gathered(sum(count_tokens(model, batch) for batch in batches[:learned])))
    distilled = min(max(seen, tokens), LONGEST_PASS * tokens)
    data = leading(collect(model, batches, tokens + distilled)[::-1], distilled)
    # After a calibration that failed halfway, the float model is gone.
    if len(data) < _FEWEST_BATCHES or not is_causal_lm(model) or any(layer.calibrated for layer in layers):
        return calibrate()
    with undisturbing(model), torch.no_grad():
        split = HeadSplit(model)
        if (head := split.read(model, data[0].inputs)[1]).weight is None:  # whole logits would not fit
            return calibrate()
        teacher = head.copied()
        targets = [_counted(split.read(model, batch.inputs)[0], batch).cpu() for batch in data]
    calibrate()
    blocks = list(find_blocks(model).values()) if model.is_activation_checkpointing else []
    with undisturbing(model), wrapped(blocks, recomputing):
        _descend(
            model, [partial(_kl, model, split, *each, teacher) for each in zip(data, targets, strict=True)]
        )


def _counted(hidden: Tensor, batch: Batch) -> Tensor:
    hidden = hidden.flatten(0, -2)
    return hidden[batch.root_weights(hidden) > 0]


def _kl(model: PreTrainedModel, split: HeadSplit, batch: Batch, target: Tensor, teacher: Head) -> Tensor:
    hidden, head = split.run(model, batch.inputs)
    head = head if isinstance(model.get_output_embeddings(), TrainableLayer) else head.detached()
    return summed_loss(_counted(hidden, batch), head, [(1, kl_term(target.to(hidden.device), teacher))])


@torch.no_grad()
def _descend(model: PreTrainedModel, losses: Sequence[Callable[[], Tensor]]) -> None:
    """Adam on all but the first few losses. It is undone unless those have fallen."""
    checked, losses = losses[:_CHECKED_BATCHES], losses[_CHECKED_BATCHES:]
    rates: dict[Any, float] = {
        each: _VECTOR_RATE * max(_SMALLEST_TYPICAL_ENTRY, float(each.abs().median()))
        for each in model.parameters()
        if each.ndim == 1
    }
    for layer in trainable_layers(model).values():
        rates |= dict.fromkeys(layer.gains, _SCALE_BOOST * scale_rate(layer))
    if rate := embedding_rate(model):
        rates[own_embedding(model)] = rate
    if not (learned := [each for each in rates if each.requires_grad]):
        return
    originals = [each.to("cpu", copy=True) for each in learned]
    optimizer = torch.optim.Adam(
        [{"params": [each], "lr": rates[each]} for each in learned], betas=(0.9, 0.99), eps=1e-12
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP, 1 - step / len(losses))
    )

    def checked_kl() -> float:
        return sum(ranks.gathered(sum(float(loss()) for loss in checked)))

    before = checked_kl()
    for loss in progress(losses, "Distilling from the float model", "batch"):
        take_step(optimizer, loss)
        schedule.step()
    if (after := checked_kl()) < before:
        logger.info(
            "Distillation has lowered the KL from the float model by %.0f%%.", 100 * (1 - after / before)
        )
    else:
        for parameter, original in zip(learned, originals, strict=True):
            parameter.copy_(original)
