"""How much of a saved model's KL each layer is to blame for.

Each saved layer is run on the float model's inputs. To second order, the error e in its output adds
(g . e)^2 / 2 to the KL, where g is the gradient of the loss on labels that the float model draws itself.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.batches import collect
from hf_qat.calibration.fisher import prediction_gradients
from hf_qat.calibration.unfolding import find_factors
from hf_qat.errors import QATError
from hf_qat.layers.base import QuantizedLayer, find_layers


@dataclass(frozen=True)
class Harm:
    by_layer: dict[str, float]
    """In nats per token, largest first. A tied pair is under its owner's name."""
    groups: list[list[str]]
    """The layers that read one tensor, which servers fuse."""


@torch.no_grad()
def measure_harm(
    original: PreTrainedModel, saved: nn.Module, rows: Tensor, tied_to: Mapping[str, str]
) -> Harm:
    """For a model from `load_packed` and its float original, both in fp32. It freezes the original."""
    _require_same_shape(original, saved)
    original.requires_grad_(False)  # so that no activations are kept for the weights' gradients
    factors, layers = find_factors(original, saved, rows[0]), find_layers(saved, QuantizedLayer)
    names = {original.get_submodule(name): name for name in layers}
    errors: dict[nn.Module, list[Tensor]] = {module: [] for module in names}
    sums = {tied_to.get(name, name): 0.0 for name in layers}

    @torch.no_grad()
    def compare(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
        name = names[module]
        if name in factors.inputs:
            args = (args[0] * factors.inputs[name], *args[1:])
        error = layers[name](*args, **kwargs) / factors.outputs.get(name, 1) - output
        errors[module].append(error.flatten(0, -2))

    def take(module: nn.Module, gradient: Tensor) -> None:
        name = names[module]
        effects = (errors[module].pop() * gradient).sum(-1)
        sums[tied_to.get(name, name)] += float(effects.square().sum()) / 2 / rows.numel()

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(compare, with_kwargs=True))
        # One row at a time, because rows share the output of a position embedding.
        prediction_gradients(original, list(names), collect(original, rows.split(1), rows.numel()), take)
    harms = {name: math.inf if math.isnan(harm) else harm for name, harm in sums.items()}
    return Harm(dict(sorted(harms.items(), key=lambda item: -item[1])), factors.groups)


def _require_same_shape(original: PreTrainedModel, saved: nn.Module) -> None:
    theirs = dict(original.named_modules())
    ours = find_layers(saved, QuantizedLayer)
    shapes: list[Any] = [(getattr(theirs.get(name), "weight", None), layer) for name, layer in ours.items()]
    if theirs.keys() - dict(saved.named_modules()).keys() or any(
        weight is None or weight.shape != layer.weight.shape for weight, layer in shapes
    ):
        raise QATError(
            f"{original.name_or_path} has other layers than the saved model: "
            "give the float model that it was made from as --reference."
        )
