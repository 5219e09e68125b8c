"""Recovers the factors of channel scaling from a saved model and its float original.

Dividing a module's outputs by factors that the next layers' inputs are multiplied by changes nothing. So
where channels can be scaled, the derivative of the logits by a channel's factor is the same on both sides.
One backward pass over a few tokens finds those places, in any architecture.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.channel_scaling import channel_maps, head_widths
from hf_qat.calibration.hooks import backpropagate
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
    gradient: Tensor


@torch.no_grad()
def recover_factors(original: PreTrainedModel, saved: nn.Module, tokens: Tensor) -> Factors:
    """The factors in `saved`, which has the modules of `original`. `tokens` is any one sequence."""
    calls = _probe(original, tokens[:_PROBE_TOKENS])
    order, groups = list(calls), dict[int, list[str]]()
    for name, call in calls.items():
        if isinstance(call.module, PROJECTIONS):
            groups.setdefault(id(call.input), []).append(name)
    factors, widths = Factors(groups=list(groups.values())), head_widths(original.modules())

    def source_of(group: list[str]) -> tuple[str, Tensor] | None:
        passed_back = sum(calls[name].gradient @ _matrix(calls[name].module) for name in group)
        by_input = _by_token(passed_back * calls[group[0]].input).sum(0)
        for source in reversed(order[: order.index(group[0])][-_LOOK_BACK:]):
            by_output = _by_token(calls[source].gradient * calls[source].output).sum(0)
            for channels in channel_maps(len(by_output), len(by_input), widths):
                channels = channels.to(by_input.device)
                gap = by_output.index_add(0, channels, -by_input)[channels]
                if gap.norm() < 0.01 * by_output[channels].norm():
                    return source, channels
        return None

    for group in factors.groups:
        if (found := source_of(group)) is not None:
            source, channels = found
            factors.outputs[source] = _estimate(calls, saved, source, group, channels, factors)
            factors.inputs |= dict.fromkeys(group, factors.outputs[source][channels])
    return factors


def _probe(model: PreTrainedModel, tokens: Tensor) -> dict[str, _Call]:
    """The first call of each projection and norm, with the gradient that noise on the logits gives it."""
    calls: dict[str, _Call] = {}
    names = {module: name for name, module in model.named_modules()}

    def watch(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Callable[[Tensor], Tensor] | None:
        if names[module] in calls or len(args) != 1 or not isinstance(output, Tensor):
            return None
        calls[names[module]] = call = _Call(module, args[0], output, torch.zeros_like(output))
        return call.gradient.copy_

    def run() -> tuple[Tensor, Tensor]:
        logits = model(input_ids=tokens.unsqueeze(0).to(model.device), use_cache=False).logits
        return logits, torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)

    norms = [module for module in names if getattr(module._parameters.get("weight"), "ndim", 0) == 1]
    backpropagate([*norms, *(module for module in names if isinstance(module, PROJECTIONS))], run, watch)
    return calls


def _estimate(
    calls: Mapping[str, _Call],
    saved: nn.Module,
    source: str,
    group: list[str],
    channels: Tensor,
    known: Factors,
) -> Tensor:
    """The factor of each of the source's outputs, by least squares between the two models."""
    call = calls[source]
    if not isinstance(call.module, PROJECTIONS):  # a norm is not rounded, so it shows its factors exactly
        theirs, ours = _by_token(call.output), _by_token(saved.get_submodule(source)(call.input))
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
    # A side that is all zeros says nothing of the sign.
    signs = torch.where(row_products.sign() + products.sign() < 0, -1, 1)
    return torch.zeros_like(rows).index_copy_(0, channels, sound[channels]).exp() * signs


def _logarithms(products: Tensor, squares: Tensor) -> Tensor:
    """log |products / squares|, within bounds, and 0 for a channel that is zero in the float model."""
    logarithms = (products / squares).abs().log().nan_to_num(-_LARGEST_LOG_FACTOR)
    return logarithms.clamp(-_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR).where(squares > 0, 0)


def _matrix(module: Any) -> Tensor:
    return oriented(module, module.weight.detach()).float()


def _by_token(activations: Tensor) -> Tensor:
    return activations.reshape(-1, activations.shape[-1])
