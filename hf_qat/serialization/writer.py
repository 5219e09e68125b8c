"""The one writer of finished models and checkpoints: their weights, config.json and side files."""

import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import CONFIG_NAME

from hf_qat.errors import QATError
from hf_qat.integrations.private_names import strict_fp32_modules
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.offloading import holding, is_offloaded
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.layers.unquantized_parameters import is_rounded_on_saving
from hf_qat.serialization.ancestor import SOURCE_KEY
from hf_qat.serialization.arrangement import Arrangement
from hf_qat.serialization.compressed_tensors import compressed_tensors_config, compressed_tensors_obstacle
from hf_qat.serialization.folder import json_bytes, read_json
from hf_qat.serialization.inventory import take_inventory
from hf_qat.serialization.manifest import MANIFEST_KEY, PACKED_METHOD, FileFormat, Manifest
from hf_qat.serialization.names import layer_of
from hf_qat.serialization.redaction import shareable_config
from hf_qat.serialization.side_files import add_stop_token, write_files
from hf_qat.serialization.source import Source
from hf_qat.serialization.tensors import SCALE_LEAF, TIED_LEAF, pack_layer


def write_model(
    model: PreTrainedModel, folder: Path, as_checkpoint: bool, options: dict[str, Any]
) -> Manifest:
    """Writes a quantized model into an empty folder, and returns its manifest as written.

    The model must be unsharded and have its adapters merged. `options` are those of `save_pretrained`.
    """
    if options.get("distributed_checkpoint"):
        raise QATError("distributed_checkpoint=True cannot hold a quantized model: save without it.")
    quantizer, ancestor = model.hf_quantizer, model.hf_quantizer.source.ancestor
    manifest = replace(
        quantizer.manifest,
        layout=_layout(model, as_checkpoint),
        base_model=ancestor.name if ancestor else None,
        settings=quantizer.manifest.settings | ({SOURCE_KEY: asdict(ancestor)} if ancestor else {}),
    )
    is_latent, inventory = manifest.layout == "checkpoint", quantizer.inventory
    # Trainer resumes by `load_state_dict`, which knows only the names in memory.
    as_source = options.get("save_original_format", True) and not is_latent
    stored = Arrangement(model, inventory, manifest, dict(_tensors(model, manifest)), as_source)
    quantizer.to_save = stored.tensors, inventory.metadata() if is_latent else {}
    try:
        type(model).save_pretrained(model, folder, **{**options, "save_original_format": False})
    finally:
        quantizer.to_save = None
    stored.require_written(folder)
    _complete(folder, quantizer.source, _with_manifest(read_json(folder / CONFIG_NAME), model, stored))
    return stored.manifest


def write_float_model(model: PreTrainedModel, source: Source, folder: Path) -> None:
    """Writes a float model with all the tensors and side files of its source, under the source's names."""
    state, ties = model.state_dict(), model.all_tied_weights_keys
    tensors = {key: tensor for key, tensor in state.items() if key not in ties}
    nothing_quantized = Manifest("packed", {}, {}, {}, "float32", None)
    stored = Arrangement(model, take_inventory(model, source), nothing_quantized, tensors, as_source=True)
    model.save_pretrained(folder, state_dict=dict(stored.tensors), save_original_format=False)
    stored.require_written(folder)
    _complete(folder, source, read_json(folder / CONFIG_NAME))


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is named like a `Trainer`'s checkpoints, and so gets latent weights."""
    return bool(re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-\d+", folder.name))


def require_packed(folder: Path) -> None:
    """Refuses to push from a folder that is named like a checkpoint."""
    if is_checkpoint(folder):
        raise QATError(f"{folder} would get latent weights, which are not for the Hub: use another name.")


def _complete(folder: Path, source: Source, config: dict[str, Any]) -> None:
    """Adds the source's side files, and the config without its local paths."""
    write_files(folder, source.side_files)
    if source.stop_token is not None:
        add_stop_token(folder, source.stop_token)
    (folder / CONFIG_NAME).write_bytes(json_bytes(shareable_config(config)))


def _layout(model: PreTrainedModel, as_checkpoint: bool) -> FileFormat:
    """A finished model is compressed-tensors wherever stock transformers loads that exactly."""
    layers = find_layers(model, TrainableLayer).values()
    if as_checkpoint and layers and all(layer.adapter is None for layer in layers):
        return "checkpoint"
    if compressed_tensors_obstacle(model):
        return "packed"
    schemes = model.hf_quantizer.manifest.schemes.values()
    return "int-quantized" if any(scheme.is_w8a8 for scheme in schemes) else "compressed-tensors"


def _tensors(model: PreTrainedModel, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    """The tensors to store, by their names in memory. One block is held at a time: it may be offloaded."""
    layers, state = find_layers(model, QuantizedLayer), model.state_dict(keep_vars=True)
    rest, written = dict(state), set()
    dtype, stay_fp32 = getattr(torch, manifest.dtype), strict_fp32_modules(model)
    # From compressed-tensors, transformers leaves experts in the dtype of their scales, whatever the model's.
    widened = expert_parts(model) if manifest.is_compressed_tensors else ()

    def stored(key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        module, leaf = layer_of(key, layers), key.rpartition(".")[2]
        if module is None:
            if state.get(model.all_tied_weights_keys.get(key)) is not tensor:
                is_rounded = manifest.layout != "checkpoint" and is_rounded_on_saving(key, tensor, stay_fp32)
                yield key, tensor.to(dtype) if is_rounded else tensor
        elif manifest.layout == "checkpoint":
            if module not in manifest.tied_to or leaf == TIED_LEAF:
                # Without our package a latent weight must not load, and an extra dimension sees to that.
                yield key, tensor.unsqueeze(-1) if leaf == "weight" else tensor
        elif module not in manifest.tied_to and module not in written:
            written.add(module)
            for name, part in pack_layer(layers[module].quantized(), manifest.layout).items():
                is_widened = name == SCALE_LEAF and part.dtype == torch.float16 and layers[module] in widened
                yield f"{module}.{name}", part.to("cpu", dtype if is_widened else None)

    for name, block in [*find_blocks(model).items(), ("", model)]:
        with holding(block):
            for key in [key for key in rest if not name or key.startswith(f"{name}.")]:
                for stored_key, tensor in stored(key, rest.pop(key)):
                    if is_offloaded(block):  # even a bias would keep the block's whole file mapped
                        tensor = tensor.detach().to("cpu", copy=True)
                    yield stored_key, tensor.detach()
        if is_offloaded(block):
            release_freed_memory()


def _with_manifest(config: dict[str, Any], model: PreTrainedModel, stored: Arrangement) -> dict[str, Any]:
    """The config that transformers wrote, with what readers must know of the quantized files."""
    manifest = stored.manifest
    if manifest.layout == "checkpoint":
        method = model.hf_quantizer.quantization_config.to_dict()
    elif manifest.layout == "packed":
        method = {"quant_method": PACKED_METHOD}
    else:
        method = compressed_tensors_config(model, stored)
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
    return config
