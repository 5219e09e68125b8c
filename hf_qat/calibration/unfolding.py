"""Recovers the channel factors that calibration folded into a saved model, given the float one.

Dividing a module's outputs by factors that the next layers' inputs are multiplied by changes nothing. So
where such a fold is possible, the derivative of the logits by a channel's factor is the same on both sides.
One backward pass over a few tokens finds those places, in any architecture.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.layers.base import PROJECTIONS, oriented

_PROBE_TOKENS = 48
_LOOK_BACK = 12
_LARGEST_LOG_FACTOR = 7


@dataclass
class Factors:
    """By module name: what the saved model's inputs and outputs are, as multiples of the float model's."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    groups: list[list[str]] = field(default_factory=list)
    """The projections that read one tensor."""


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    input: Tensor
    output: Tensor


def find_factors(original: PreTrainedModel, saved: nn.Module, row: Tensor) -> Factors:
    """`saved` has the modules of `original`, and `row` is some tokens."""
    calls, gradients = _probe(original, row[:_PROBE_TOKENS])
    order, groups = list(calls), dict[int, list[str]]()
    for name, call in calls.items():
        if isinstance(call.module, PROJECTIONS):
            groups.setdefault(id(call.input), []).append(name)
    head_widths = {vars(module).get("head_dim") or 0 for module in original.modules()} - {0}
    factors = Factors(groups=list(groups.values()))

    def fold_into(group: list[str]) -> tuple[str, Tensor] | None:
        passed_back = sum(gradients[name] @ _matrix(calls[name].module) for name in group)
        by_input = _rows(passed_back * calls[group[0]].input).sum(0)
        for source in reversed(order[: order.index(group[0])][-_LOOK_BACK:]):
            by_output = _rows(gradients[source] * calls[source].output).sum(0)
            for channels in _channel_maps(len(by_output), len(by_input), head_widths):
                channels = channels.to(by_input.device)
                gap = by_output.index_add(0, channels, -by_input)[channels]
                if gap.norm() < 0.01 * by_output[channels].norm():
                    return source, channels
        return None

    with torch.no_grad():
        for group in factors.groups:
            if (fold := fold_into(group)) is not None:
                source, channels = fold
                by_output = _estimate(calls, saved, source, group, channels, factors)
                factors.outputs[source] = by_output
                factors.inputs |= dict.fromkeys(group, by_output[channels])
    return factors


def _probe(model: PreTrainedModel, row: Tensor) -> tuple[dict[str, _Call], dict[str, Tensor]]:
    """The first call of each projection and norm, and the gradient of some noisy logits by its output."""
    calls: dict[str, _Call] = {}
    anchor = torch.zeros((), requires_grad=True)

    def watch(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        if name in calls or len(args) != 1 or not isinstance(output, Tensor):
            return None
        calls[name] = _Call(module, args[0], output + anchor)
        return calls[name].output.clone()  # the model may change it in place

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in model.named_modules():
            weight = module._parameters.get("weight")
            if isinstance(module, PROJECTIONS) or (weight is not None and weight.ndim == 1):
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        logits = model(input_ids=row.unsqueeze(0).to(model.device), use_cache=False).logits
        noise = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
        outputs = [call.output for call in calls.values()]
        gradients = torch.autograd.grad(logits, outputs, noise, materialize_grads=True)
    return calls, dict(zip(calls, gradients, strict=True))


def _channel_maps(outputs: int, inputs: int, head_widths: set[int]) -> Iterator[Tensor]:
    """For each input, the output that it may come from."""
    if outputs >= inputs:  # a fused layer has its values, or its up projection, last
        yield torch.arange(outputs - inputs, outputs)
    for width in head_widths:
        if inputs > outputs and inputs % outputs == 0 == outputs % width:
            yield torch.arange(outputs).view(-1, width).repeat_interleave(inputs // outputs, 0).flatten()


def _estimate(
    calls: Mapping[str, _Call],
    saved: nn.Module,
    source: str,
    group: list[str],
    channels: Tensor,
    known: Factors,
) -> Tensor:
    call = calls[source]
    if not isinstance(call.module, PROJECTIONS):  # a norm is not rounded, so it shows its factors exactly
        theirs, ours = _rows(call.output), _rows(saved.get_submodule(source)(call.input))
        products = (ours * theirs).sum(0)
        return _logarithms(products, theirs.square().sum(0)).exp() * torch.where(products < 0, -1, 1)

    theirs, ours = _matrix(call.module), _matrix(saved.get_submodule(source)) * known.inputs.get(source, 1)
    row_products = (ours * theirs).sum(1)
    rows = _logarithms(row_products, theirs.square().sum(1))
    products, squares = torch.zeros_like(rows), torch.zeros_like(rows)
    for name in group:
        theirs, ours = _matrix(calls[name].module), _matrix(saved.get_submodule(name))
        products.index_add_(0, channels, (ours * theirs).sum(0))
        squares.index_add_(0, channels, theirs.square().sum(0))
    columns = -_logarithms(products, squares)
    # Calibration's factors lie around 1, and damage to one side moves that side's estimate further from it.
    sound = min(rows, columns, key=lambda side: float(side[channels].square().mean()))
    signs = torch.where((row_products < 0) & (products < 0), -1, 1)
    return torch.zeros_like(rows).index_copy_(0, channels, sound[channels]).exp() * signs


def _logarithms(products: Tensor, squares: Tensor) -> Tensor:
    """Of the sizes of least-squares factors. A channel that is zero in the float model has none."""
    logarithms = (products / squares).abs().log().nan_to_num(-_LARGEST_LOG_FACTOR)
    return logarithms.clamp(-_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR).where(squares > 0, 0)


def _matrix(module: Any) -> Tensor:
    return oriented(module, module.weight.detach()).float()


def _rows(activations: Tensor) -> Tensor:
    return activations.reshape(-1, activations.shape[-1])
