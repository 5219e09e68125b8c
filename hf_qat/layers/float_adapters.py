"""Keeps what an adapter learnt on the float model, whose channels calibration scales."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grid.scales import min_max_grid
from hf_qat.kernels.device import computing_in
from hf_qat.layers.adapters import InsideLora, merged_module, peft_wrappers, set_latent, without_adapters
from hf_qat.layers.base import find_blocks, oriented
from hf_qat.layers.experts import split_experts
from hf_qat.layers.trainable import TrainableLayer, trainable_layers

ADAPTED = "adapted"
"""In a manifest's settings: the model holds an adapter that its float ancestor lacks."""


class ChannelScales(NamedTuple):
    """A layer's weight is the float model's times `rows[:, None] * columns`. Both stay on the CPU."""

    rows: Tensor
    columns: Tensor


def note_scaling(layer: TrainableLayer, rows: Tensor | None = None, columns: Tensor | None = None) -> None:
    """Calibration has multiplied the layer's rows or columns by these."""
    known = _scales(layer)
    vars(layer)["channel_scales"] = ChannelScales(
        known.rows if rows is None else known.rows * rows.cpu(),
        known.columns if columns is None else known.columns * columns.cpu(),
    )


def forget_scaling(model: nn.Module) -> None:
    """For a model that is given the weights of another calibration."""
    for layer in trainable_layers(model).values():
        vars(layer).pop("channel_scales", None)


def knows_scaling(model: PreTrainedModel) -> bool:
    """Whether the way from the float model's channels to this one's is known. No file records it."""
    layers = trainable_layers(model).values()
    is_recorded = all("channel_scales" in vars(layer) for layer in layers if layer.calibrated)
    return model.hf_quantizer.starts_from_float and is_recorded


def note_adapted(model: PreTrainedModel) -> None:
    manifest = model.hf_quantizer.manifest
    model.hf_quantizer.manifest = replace(manifest, settings={**manifest.settings, ADAPTED: True})


def is_adapted(model: PreTrainedModel) -> bool:
    return ADAPTED in model.hf_quantizer.manifest.settings


@contextmanager
def adapters_in_weights(model: PreTrainedModel, layers: list[TrainableLayer]) -> Iterator[None]:
    """Inside, calibration sees plain layers whose weights include the adapters in force.

    Afterwards every adapter is scaled as its layer was, and base and update add up to the calibrated weight.
    """
    for layer in layers:
        note_scaling(layer)
    before = {layer: _scales(layer) for layer in layers if layer.adapter is not None}
    adapted = [layer for layer in before if _has_effect(layer.lora_b, layer.lora_a)]
    if adapted:
        note_adapted(model)
    _add_updates(adapted)
    try:
        with without_adapters(layers):
            yield
    finally:
        for layer, earlier in before.items():
            now = _scales(layer)
            _rescale(
                layer.adapter, None, ChannelScales(now.rows / earlier.rows, now.columns / earlier.columns)
            )
        for layer in adapted:
            with without_adapters([layer]):
                calibrated = layer.float_weight()
            set_latent(layer, calibrated - (layer.float_weight() - calibrated))


@torch.no_grad()
def fit_in(model: nn.Module, name: str) -> None:
    """Scales an adapter that has just been loaded as calibration has, or widens the first grid for it."""
    for layer in trainable_layers(model).values():
        if layer.adapter is None:
            continue
        _rescale(layer.adapter, name, _scales(layer))
        if not (layer.calibrated or layer.scale_log_gain.any()):
            layer.set_grid(*min_max_grid(_widest(layer), layer.scheme))


def _widest(layer: Any) -> Tensor:
    """Each weight at its largest, with any one of the adapters or with none."""
    base, wrapper = layer.matrix.float(), layer.adapter
    widest = base
    for name in wrapper.lora_A:
        weight = base + oriented(layer, wrapper.get_delta_weight(name))
        widest = weight.where(weight.abs() > widest.abs(), widest)
    return widest


def replaces_scaled_parts(model: nn.Module, config: Any) -> bool:
    """Whether the adapter has its own copies of the biases or norms that calibration scales."""
    names = [
        name for prefix, block in find_blocks(model).items() for name, _ in block.named_modules(prefix=prefix)
    ]
    return config.bias != "none" or any(name.endswith(tuple(config.modules_to_save or ())) for name in names)


def absorb_adapters(model: nn.Module) -> None:
    """Puts the adapters in force into the latent weights of a copy that is about to become the teacher."""
    layers = trainable_layers(model).values()
    _add_updates(layer for layer in layers if layer.adapter and _has_effect(layer.lora_b, layer.lora_a))


@torch.no_grad()
def adapt_like(student: PreTrainedModel, ancestor: PreTrainedModel) -> None:
    """Merges the student's adapters into its float ancestor, if they came from the float model."""
    if not is_adapted(student):
        return
    wrappers, configs = peft_wrappers(student), getattr(student, "peft_config", {}).values()
    if not (wrappers and knows_scaling(student)) or any(replaces_scaled_parts(student, c) for c in configs):
        raise QATError(
            "The model holds an adapter that its float ancestor lacks, so distilling would undo it: "
            "merge the adapter into the float model, and pass that as teacher=."
        )
    split_experts(ancestor)
    for name, wrapper in wrappers.items():
        if not isinstance(wrapper, InsideLora):
            ancestor.set_submodule(name, merged_module(wrapper).to(ancestor.device, ancestor.dtype))
            continue
        lora_b, lora_a = wrapper.factors()
        if lora_a is not None and lora_b is not None:
            rows, columns = _scales(wrapper.base_layer)
            module = ancestor.get_submodule(name)
            module.weight = nn.Parameter(module.weight.clone())  # it may be a view of the model's file
            update = (lora_b.cpu() / rows.unsqueeze(-1)) @ (lora_a.cpu() / columns)
            oriented(module, module.weight).add_(update.to(module.weight))


def _scales(layer: Any) -> ChannelScales:
    return vars(layer).get("channel_scales") or ChannelScales(*(torch.ones(n) for n in layer.matrix.shape))


def _add_updates(layers: Iterable[TrainableLayer]) -> None:
    for layer in layers:
        set_latent(layer, layer.float_weight())


@torch.no_grad()
def _rescale(wrapper: Any, only: str | None, scales: ChannelScales) -> None:
    """A fresh adapter keeps its start, whose size sets how fast it learns."""
    for name in wrapper.lora_A:
        lora_b, lora_a = wrapper.lora_B[name].weight, wrapper.lora_A[name].weight
        if only in (None, name) and _has_effect(lora_b, lora_a):
            lora_b.mul_(scales.rows.to(lora_b).unsqueeze(-1))
            lora_a.mul_(scales.columns.to(lora_a))


@torch.no_grad()
def _has_effect(lora_b: Tensor | None, lora_a: Tensor | None) -> bool:
    """Whether the product is more than rounding. The orthogonal start has two factors that cancel."""
    if lora_b is None or lora_a is None:
        return False
    with computing_in(torch.float32, lora_b.device):
        left, right = lora_b.float().T @ lora_b.float(), lora_a.float() @ lora_a.float().T
    return bool((left * right).sum() > 1e-5 * left.trace() * right.trace())
