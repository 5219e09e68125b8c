"""How much KL each layer of a saved model would add if it were the only one quantized.

Each saved layer is run on the float model's inputs. To second order, the error e in its output adds the
mean of (g . e)^2 / 2, where g comes back from noise on the logits whose covariance is the Fisher matrix.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.unfolding import Factors, find_factors
from hf_qat.errors import QATError
from hf_qat.layers.base import QuantizedLayer, find_layers
from hf_qat.log import progress

_ROWS_OF_PRIOR = 16


@dataclass(frozen=True)
class Harm:
    by_layer: dict[str, float]
    """In nats per token, largest first. A tied pair is under its owner's name."""
    groups: list[list[str]]
    """The layers that read one tensor, which servers fuse."""


def measure_harm(
    original: PreTrainedModel,
    saved: nn.Module,
    rows: Tensor | Sequence[Tensor],
    tied_to: Mapping[str, str],
    counted: Sequence[Tensor] | None = None,
) -> Harm:
    """For a model from `load_packed` and its float original, both in fp32. It freezes the original.

    `counted` marks the positions of each row whose predictions count. By default, all do.
    """
    counted = counted or [torch.ones_like(row, dtype=torch.bool) for row in rows]
    layers = find_layers(saved, QuantizedLayer)
    _require_same_layers(original, saved, layers)
    original.requires_grad_(False)  # so that no activations are kept for the weights' gradients
    factors, generator = find_factors(original, saved, rows[0]), torch.Generator().manual_seed(0)
    of_rows: dict[str, float] = defaultdict(float)
    of_tokens: dict[str, float] = defaultdict(float)
    for row, wanted in zip(progress(rows, "Finding the layers that do harm", "row"), counted, strict=True):
        for name, effects in _effects(original, layers, factors, row, wanted, generator):
            of_rows[tied_to.get(name, name)] += float(effects.sum().square())
            of_tokens[tied_to.get(name, name)] += float(effects.square().sum())
    ratios = _steadied({name: of_rows[name] / (of_tokens[name] or 1) for name in of_tokens}, len(rows))
    positions = sum(int(wanted.sum()) for wanted in counted)
    harms = {name: ratios[name] * total / 2 / positions for name, total in of_tokens.items()}
    harms = {name: math.inf if math.isnan(harm) else harm for name, harm in harms.items()}
    return Harm(dict(sorted(harms.items(), key=lambda item: -item[1])), factors.groups)


@torch.enable_grad()
def _effects(
    original: PreTrainedModel,
    layers: Mapping[str, nn.Module],
    factors: Factors,
    row: Tensor,
    counted: Tensor,
    generator: torch.Generator,
) -> list[tuple[str, Tensor]]:
    """g . e for each call of a layer and each token: the gradient by a dial, at zero, that would add e."""
    names, dials = [], []

    def add_error(name: str, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        with torch.no_grad():
            if name in factors.inputs:
                args = (args[0] * factors.inputs[name], *args[1:])
            error = layers[name](*args, **kwargs) / factors.outputs.get(name, 1) - output
            error.nan_to_num_(1e9, 1e9, -1e9)  # a broken layer must not spoil the others' figures
        names.append(name)
        dials.append(output.new_zeros(*output.shape[:-1], 1, requires_grad=True))
        return output.addcmul(dials[-1], error)

    with ExitStack() as hooks:
        for name in layers:
            hook = partial(add_error, name)
            hooks.enter_context(original.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        logits = original(input_ids=row.unsqueeze(0).to(original.device), use_cache=False).logits
    chances = logits.detach().softmax(-1)
    signs = torch.empty(logits.shape).bernoulli_(generator=generator).mul_(2).sub_(1).mul_(counted[:, None])
    noise = signs.to(logits).mul_(chances.sqrt())
    noise.sub_(chances.mul_(noise.sum(-1, keepdim=True)))
    return list(zip(names, torch.autograd.grad(logits, dials, noise, materialize_grads=True), strict=True))


def _steadied(ratios: dict[str, float], rows: int) -> dict[str, float]:
    """Attention adds up the errors of a row's tokens, so the square of their sum is what counts.

    But that gives one noisy sample a row. Its ratio to the sum of squares, which is steady, is therefore
    drawn towards that of the same layer in the other blocks.
    """
    kinds = {name: re.sub(r"\.\d+\.", ".", name) for name in ratios}
    alike = defaultdict(list)
    for name, ratio in ratios.items():
        alike[kinds[name]].append(ratio if math.isfinite(ratio) else 1)
    own = rows / (rows + _ROWS_OF_PRIOR)
    return {name: own * ratio + (1 - own) * fmean(alike[kinds[name]]) for name, ratio in ratios.items()}


def _require_same_layers(original: PreTrainedModel, saved: nn.Module, layers: Mapping[str, Any]) -> None:
    theirs: dict[str, Any] = dict(original.named_modules())
    if theirs.keys() - dict(saved.named_modules()).keys() or any(
        name not in theirs or theirs[name].weight.shape != layer.weight.shape
        for name, layer in layers.items()
    ):
        raise QATError(
            f"{original.name_or_path} has other layers than the saved model: "
            "give the float model that it was made from as --reference."
        )
