"""Saves a tiny quantized model, and beside it a float twin with the same values."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_NAME

from hf_qat import QATConfig
from hf_qat.calibration.activation_ranges import lacks_ranges
from hf_qat.calibration.calibrate import observe
from hf_qat.layers.base import as_stock
from hf_qat.layers.experts import fuse_experts, split_experts
from tests import tiny

Tensors = dict[str, Tensor]


def save_source(
    original: PreTrainedModel, folder: Path, draft: Callable[[Tensors], Tensors] | None
) -> Tensors:
    """Into `source`. `draft` makes the layers for speculative decoding, and those are returned."""
    if any(name.endswith("e_score_correction_bias") for name in original.state_dict()):
        original.config.get_text_config().topk_method = "noaux_tc"  # as published; only vLLM reads it
    _save_float(original.bfloat16(), folder / "source", {})
    extras = draft(load_file(folder / "source" / SAFE_WEIGHTS_NAME)) if draft else {}
    if extras:
        _save_float(original, folder / "source", extras)
        (folder / "has_draft").touch()
    return extras


def prepare(original: PreTrainedModel, folder: Path, settings: dict[str, Any]) -> PreTrainedModel:
    return type(original).from_pretrained(folder / "source", quantization_config=QATConfig(**settings))


def save_pair(original: PreTrainedModel, model: PreTrainedModel, folder: Path, extras: Tensors) -> None:
    """Into `saved`, and into `twin`, which stock transformers writes."""
    tiny.disturb(model)
    if lacks_ranges(model):
        observe(model, tiny.batches(1))
    model.save_pretrained(folder / "saved")

    twin = copy.deepcopy(original)
    split_experts(twin)
    values = dict(model.named_parameters())
    for name, weight in tiny.weights(model).items():
        values[f"{name}.weight"] = as_stock(model.get_submodule(name), weight)
    with torch.no_grad():
        for name, parameter in twin.named_parameters():
            parameter.copy_(values[name])
    fuse_experts(twin)
    _save_float(twin, folder / "twin", extras)


def _save_float(model: PreTrainedModel, folder: Path, extras: Tensors) -> None:
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tensors = {
        name: each.clone() for name, each in {**load_file(folder / SAFE_WEIGHTS_NAME), **extras}.items()
    }
    tower = getattr(getattr(model.config, "vision_config", None), "model_type", None)
    if tower in ("clip_vision_model", "siglip_vision_model"):
        # The published models have this level in their names. vLLM needs it, and transformers 5 drops it.
        inside = r"(?<=vision_tower\.)(?!vision_model)"
        tensors = {re.sub(inside, "vision_model.", name): each for name, each in tensors.items()}
    save_file(tensors, folder / SAFE_WEIGHTS_NAME, {"format": "pt"})
