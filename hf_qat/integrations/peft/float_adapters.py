"""Carries an adapter that was trained on the float model through calibration and into the teacher."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.integrations.peft.lora import (
    QuantizedLoraMixin,
    merged_module,
    peft_wrappers,
    set_latent,
)
from hf_qat.kernels.device import in_full_precision
from hf_qat.layers.base import find_blocks, oriented, overriding
from hf_qat.layers.channel_scales import knows_scaling, note_scaling
from hf_qat.layers.experts import split_experts
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.serialization.lineage import ADAPTED


def note_adapted(model: PreTrainedModel) -> None:
    """Records in the manifest that the model holds an adapter which its float ancestor lacks."""
    manifest = model.hf_quantizer.manifest
    model.hf_quantizer.manifest = replace(manifest, settings={**manifest.settings, ADAPTED: True})


def is_adapted(model: PreTrainedModel) -> bool:
    return ADAPTED in model.hf_quantizer.manifest.settings


@contextmanager
def adapters_in_weights(model: PreTrainedModel, layers: list[TrainableLayer]) -> Iterator[None]:
    """A context in which calibration sees plain layers whose weights include the applied adapters.

    On leaving it, the update is subtracted again, so that base and update add up to the calibrated weight.
    """
    for layer in layers:
        note_scaling(layer)
    if adapted := _absorb(layers):
        note_adapted(model)
    try:
        with overriding("adapter", dict.fromkeys(layers)):
            yield
    finally:
        for layer in adapted:
            with overriding("adapter", {layer: None}):
                calibrated = layer.float_weight()
            set_latent(layer, calibrated - (layer.float_weight() - calibrated))


@torch.no_grad()
def widen_first_grids(model: nn.Module) -> None:
    """Refits the round-to-nearest scales of uncalibrated layers, which would clip what an adapter adds."""
    for layer in trainable_layers(model).values():
        if layer.adapter is not None and not (layer.calibrated or any(gain.any() for gain in layer.gains)):
            layer.set_grid(layer.grid.round_to_nearest(_widest(layer), layer.shared_scale))


def _widest(layer: TrainableLayer) -> Tensor:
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
    """Merges the applied adapters into the latent weights of a copy that is about to become the teacher."""
    _absorb(trainable_layers(model).values())


@torch.no_grad()
def merge_student_adapters(student: PreTrainedModel, ancestor: PreTrainedModel) -> None:
    """Merges the student's adapters into its float ancestor, if they came from the float model."""
    if not is_adapted(student):
        return
    wrappers, configs = peft_wrappers(student), getattr(student, "peft_config", {}).values()
    has_lost_one = not wrappers or any("has_merged" in vars(module) for module in student.modules())
    if has_lost_one or not knows_scaling(student) or any(replaces_scaled_parts(student, c) for c in configs):
        raise QATError(
            "The model holds an adapter that its float ancestor lacks, so distilling would undo it: "
            "merge the adapter into the float model, and pass that as teacher=."
        )
    split_experts(ancestor)
    for name, wrapper in wrappers.items():
        if isinstance(wrapper, QuantizedLoraMixin):
            module = ancestor.get_submodule(name)
            update = sum(each.to(module.weight) for each in wrapper.updates())
            module.weight = nn.Parameter(module.weight + update)
        else:
            ancestor.set_submodule(name, merged_module(wrapper).to(ancestor.device, ancestor.dtype))


def _absorb(layers: Iterable[TrainableLayer]) -> list[TrainableLayer]:
    """Adds the applied adapters to the latent weights, and returns the layers that have changed."""
    adapted = [layer for layer in layers if layer.adapter and _has_effect(*layer.adapter.factors())]
    for layer in adapted:
        set_latent(layer, layer.float_weight())
    return adapted


@torch.no_grad()
def _has_effect(lora_b: Tensor | None, lora_a: Tensor | None) -> bool:
    """Whether `B A` is more than rounding error. The factors of the "orthogonal" initialization cancel."""
    if lora_b is None or lora_a is None:
        return False
    with in_full_precision(lora_b.device):
        left, right = lora_b.float().T @ lora_b.float(), lora_a.float() @ lora_a.float().T
    return bool((left * right).sum() > 1e-5 * left.trace() * right.trace())
