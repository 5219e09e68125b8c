"""GPTQ for the routed experts of a mixture-of-experts block, from one pass over the block.

Each expert is calibrated on its own tokens, weighted as the router weights them, and on a light sample of all
tokens. That sample is all that an unused expert has, and it hardly matters to a busy one.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.calibration.block import Block
from hf_qat.calibration.channel_scaling import against_shared_errors
from hf_qat.calibration.gptq import ErrorFeedback, quantize_alike, quantize_layer, weights_at_once
from hf_qat.calibration.hessian import Hessian
from hf_qat.kernels.device import in_full_precision
from hf_qat.layers.base import StopForward, find_layers
from hf_qat.layers.experts import SplitExperts, find_experts
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger

_SHARED_TOKENS_PER_INPUT = 2
_SHARED_TOKEN_WEIGHT = 0.25
_EXPERT_BATCH = 2
"""In `weights_at_once`."""
_NAMES_SHOWN = 3


def quantize_experts(block: Block, experts: SplitExperts) -> None:
    """Quantizes each expert on the inputs that the block gives it with the weights now in force."""
    routed = _routed_tokens(block, experts)
    if not all(ranks.gathered(routed is not None and len(routed[0]) > 0)) or routed is None:
        experts.calibration_tokens = [0] * len(experts.experts)
        return
    hidden, chosen, weights = routed
    counts = chosen.flatten().bincount(minlength=len(experts.experts))
    own, counts = counts.tolist(), counts[: len(experts.experts)]  # the last may be of unrouted choices
    ranks.add_up([counts])
    experts.calibration_tokens = counts.tolist()
    wanted = max(1, _SHARED_TOKENS_PER_INPUT * hidden.shape[1] // ranks.count())
    shared = hidden[:: max(1, len(hidden) // wanted)]
    shared_weights = (_mean(weights.abs().flatten()) * _SHARED_TOKEN_WEIGHT**0.5).expand(len(shared))
    order = chosen.flatten().argsort(stable=True)
    tokens_of, weights_of = (order // chosen.shape[1]).split(own), weights.flatten()[order].abs().split(own)

    def hessian_of(index: int, stage: int, width: int) -> Hessian:
        inputs = torch.cat([hidden[tokens_of[index]], shared])
        root_weights = torch.cat([weights_of[index], shared_weights])
        # The damping assumes weights near 1.
        root_weights /= _mean(root_weights.square()).sqrt().clamp_min(1e-12)
        hessian, size = Hessian(width, hidden.device), weights_at_once(hidden.device) // hidden.shape[1]
        for part, roots in zip(inputs.split(size), root_weights.split(size), strict=True):
            hessian.add(experts.activations(index, part) if stage else part, roots)
        hessian.add_other_ranks()
        return hessian

    for stage in (1, 0):  # the last projection first, while the others are still float
        for batch in _batches(experts, stage):
            hessians = [hessian_of(at, stage, layers[0].matrix.shape[1]) for at, layers in batch.items()]
            with in_full_precision(hidden.device):
                _quantize_batch(list(batch.values()), hessians)


def report_starved(model: nn.Module) -> None:
    """Warns of experts with fewer tokens than inputs, whose own data leaves some directions unseen."""
    starved, total = {}, 0
    for name, experts in find_experts(model).items():
        for index, tokens in enumerate(experts.calibration_tokens or []):
            total += 1
            if tokens < experts.layers(index, 0)[0].in_features:
                starved[f"{name}.{index}"] = tokens
    if starved:
        fewest = sorted(starved.items(), key=lambda item: item[1])[:_NAMES_SHOWN]
        logger.warning(
            "%d of %d experts got few tokens or none (%s), so their grids rest on the other experts' tokens: "
            "calibrate on more text, or on more varied text.",
            *(len(starved), total, ", ".join(f"{name}: {tokens}" for name, tokens in fewest)),
        )


def _batches(experts: SplitExperts, stage: int) -> Iterator[dict[int, list[TrainableLayer]]]:
    """The quantized layers of a stage, for a few experts at a time that have the same grids."""
    alike: dict[object, dict[int, list[TrainableLayer]]] = defaultdict(dict)
    for index in range(len(experts.experts)):
        found = (find_layers(module, TrainableLayer).values() for module in experts.layers(index, stage))
        if layers := list(chain.from_iterable(found)):
            alike[tuple((layer.grid, layer.matrix.shape) for layer in layers)][index] = layers
    for by_expert in alike.values():
        matrices = [layer.matrix for layer in next(iter(by_expert.values()))]
        size = max(sum(map(torch.numel, matrices)), matrices[0].shape[1] ** 2)  # the weights or the Hessian
        room = _EXPERT_BATCH * weights_at_once(matrices[0].device)
        yield from map(dict, ranks.buckets(by_expert.items(), lambda _: size, room))  # noqa: B023


def _quantize_batch(groups: list[list[TrainableLayer]], hessians: list[Hessian]) -> None:
    def feedback(layers: list[TrainableLayer], hessian: Hessian) -> ErrorFeedback:
        return ErrorFeedback.of_inputs(against_shared_errors(hessian.damped(), layers), layers)

    usable, tasks = [], []
    for layers, hessian in zip(groups, hessians, strict=True):
        if hessian.is_usable:
            usable.append(layers)
            tasks.append(partial(feedback, layers, hessian))
        else:
            for layer in layers:
                quantize_layer(layer, layer.matrix)
    if usable:
        found = ranks.divided(tasks, usable[0][0].matrix.device)
        quantize_alike(usable, [ErrorFeedback(*each) for each in found])


def _mean(values: Tensor) -> Tensor:
    """The mean over the values of all ranks."""
    totals = torch.stack([values.float().sum(), values.new_full((), len(values), dtype=torch.float32)])
    ranks.add_up([totals])
    return totals[0] / totals[1]


def _routed_tokens(block: Block, experts: SplitExperts) -> list[Tensor] | None:
    """The real tokens that reach the experts, the experts chosen for each, and the router's weights."""
    seen: list[tuple[Tensor, ...]] = []

    def watch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden, chosen, weights = experts.routing(*args, **kwargs)
        counts = batch.root_weights(hidden) * (chosen < len(experts.experts)).any(-1)
        seen.append(tuple(each[counts > 0] for each in (hidden, chosen, weights * counts.unsqueeze(-1))))
        raise StopForward

    with experts.register_forward_pre_hook(watch, with_kwargs=True):
        for index, batch in enumerate(block.batches):  # noqa: B007
            with suppress(StopForward):
                block.quantized.run(index)
    return [torch.cat(parts) for parts in zip(*seen, strict=True)] if seen else None
