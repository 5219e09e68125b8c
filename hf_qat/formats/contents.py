"""The weight files and the config.json of a finished model or a checkpoint."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from hf_qat.errors import QATError
from hf_qat.formats.arrangement import Arrangement
from hf_qat.formats.inventory import take_inventory
from hf_qat.formats.manifest import MANIFEST_KEY, PACKED_METHOD, Layout, Manifest
from hf_qat.formats.source import Source
from hf_qat.formats.stock import stock_config, stock_obstacle
from hf_qat.formats.tensors import pack_layer
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.leftovers import is_rounded_on_saving
from hf_qat.layers.paging import holding, is_paged
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger


def write_model(
    model: PreTrainedModel, folder: Path, manifest: Manifest, as_checkpoint: bool, options: dict[str, Any]
) -> Manifest:
    """Into an empty folder, with the `options` of `save_pretrained`. Returns the manifest as written."""
    if options.get("distributed_checkpoint"):
        raise QATError("distributed_checkpoint=True cannot hold a quantized model: save without it.")
    quantizer, manifest = model.hf_quantizer, replace(manifest, layout=_layout(model, as_checkpoint))
    is_checkpoint, inventory = manifest.layout == "checkpoint", quantizer.inventory
    # Trainer resumes by `load_state_dict`, which knows only the names in memory.
    as_source = options.get("save_original_format", True) and not is_checkpoint
    stored = Arrangement(model, inventory, manifest, dict(_tensors(model, manifest)), as_source)
    quantizer.to_save = stored.tensors, inventory.metadata() if is_checkpoint else {}
    try:
        type(model).save_pretrained(model, folder, **{**options, "save_original_format": False})
    finally:
        quantizer.to_save = None
    stored.require_written(folder)
    _describe_in_config(folder / CONFIG_NAME, model, stored)
    return stored.manifest


def write_float_model(model: PreTrainedModel, source: Source, folder: Path) -> None:
    """As its `save_pretrained` does, but with all the tensors of its source, under their names."""
    state, ties = model.state_dict(), model.all_tied_weights_keys
    tensors = {key: tensor for key, tensor in state.items() if key not in ties}
    nothing_quantized = Manifest("packed", {}, {}, {}, "float32", None)
    stored = Arrangement(model, take_inventory(model, source), nothing_quantized, tensors, as_source=True)
    model.save_pretrained(folder, state_dict=dict(stored.tensors), save_original_format=False)
    stored.require_written(folder)


def _layout(model: PreTrainedModel, as_checkpoint: bool) -> Layout:
    layers = find_layers(model, TrainableLayer).values()
    if as_checkpoint and layers and all(layer.adapter is None for layer in layers):
        if not model.training:
            logger.info("A folder named checkpoint-N gets latent weights; any other name gets packed ones.")
        return "checkpoint"
    if stock_obstacle(model):
        return "packed"
    schemes = model.hf_quantizer.manifest.schemes.values()
    return "int-quantized" if any(scheme.activations for scheme in schemes) else "compressed-tensors"


def _tensors(model: PreTrainedModel, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    """One block at a time, since the model may hold no more than that."""
    layers, state = find_layers(model, QuantizedLayer), model.state_dict(keep_vars=True)
    rest, written, routed = dict(state), set(), expert_parts(model)
    stay_fp32 = model._keep_in_fp32_modules_strict or ()

    def stored(key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        module, _, leaf = key.rpartition(".")
        module = module.removesuffix(".packed")
        if module not in layers or leaf == "bias":
            if state.get(model.all_tied_weights_keys.get(key)) is not tensor:
                is_rounded = manifest.layout != "checkpoint" and is_rounded_on_saving(key, tensor, stay_fp32)
                yield key, tensor.to(getattr(torch, manifest.dtype)) if is_rounded else tensor
        elif manifest.layout == "checkpoint":
            # Tied layers keep their bits, by which resuming tells a checkpoint from other weights.
            if module not in manifest.tied_to or leaf == "grid_bits":
                # Without our package a latent weight must not load, and an extra dimension sees to that.
                yield key, tensor.unsqueeze(-1) if leaf == "weight" else tensor
        elif module not in manifest.tied_to and module not in written:
            written.add(module)
            for name, part in pack_layer(layers[module].quantized(), manifest.layout).items():
                # The stock loader leaves experts in the dtype of their scales, whatever the model's.
                is_widened = name == "weight_scale" and manifest.is_stock and layers[module] in routed
                yield (
                    f"{module}.{name}",
                    part.to("cpu", getattr(torch, manifest.dtype) if is_widened else None),
                )

    for name, block in [*find_blocks(model).items(), ("", model)]:
        with holding(block):
            for key in [key for key in rest if not name or key.startswith(f"{name}.")]:
                for stored_key, tensor in stored(key, rest.pop(key)):
                    # Even a bias would keep the whole file of a paged block mapped.
                    yield (
                        stored_key,
                        tensor.detach().to("cpu", copy=True) if is_paged(block) else tensor.detach(),
                    )
        if is_paged(block):
            release_freed_memory()


def _describe_in_config(file: Path, model: PreTrainedModel, stored: Arrangement) -> None:
    manifest = stored.manifest
    if manifest.layout == "checkpoint":
        method = model.hf_quantizer.quantization_config.to_dict()
    elif manifest.layout == "packed":
        method = {"quant_method": PACKED_METHOD}
    else:
        method = stock_config(model, stored)
    config = json.loads(file.read_text(encoding="utf-8"))
    if manifest.tied_to and model.hf_quantizer.source_ties_embeddings:
        config["tie_word_embeddings"] = True  # PEFT's merging takes two computed weights for untied ones
    if model.hf_quantizer.source_uses_cache:
        config["use_cache"] = True  # Trainer switches it off on the live model
    if stored.composite:
        config = stored.composite.config_with(config)
    config["quantization_config"] = {**method, MANIFEST_KEY: manifest.to_dict()}
    if isinstance(config.get("text_config"), dict):  # a text-only class reads nothing else
        config["text_config"]["quantization_config"] = {**method, MANIFEST_KEY: None}
    config["dtype"] = manifest.dtype
    for part in stored.architecture.config.sub_configs:
        if isinstance(config.get(part), dict):
            config[part]["dtype"] = manifest.dtype
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
