"""The one writer of finished models and checkpoints. It stands in for a prepared model's save_pretrained."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import CONFIG_NAME, cached_file

from hf_qat.errors import QATError, first_line
from hf_qat.formats.folder import read_manifest, staged
from hf_qat.formats.hub import HubRepository
from hf_qat.formats.manifest import MANIFEST_KEY, PACKED_METHOD, Layout, Manifest
from hf_qat.formats.stock import stock_config, stock_obstacle
from hf_qat.formats.tensors import pack_layer
from hf_qat.layers.base import QuantizedLayer, find_layers
from hf_qat.layers.leftovers import is_rounded_on_saving
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger

_CHECKPOINT_FOLDER = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-\d+")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    """Writes the packed model, or a resumable checkpoint into a folder named like Trainer's."""
    if not is_main_process:
        return
    folder = Path(save_directory)
    if folder.is_file():
        raise QATError(f"{folder} is a file: give a folder to save the model in.")
    if state_dict is not None:
        _require_own_state(model, state_dict)

    quantizer = model.hf_quantizer
    manifest = replace(quantizer.manifest, layout=_layout(model, folder))
    options.setdefault("save_original_format", False)  # the manifest and Trainer's resume use live names
    with staged(folder) as scratch:
        quantizer.tensors_to_save = dict(_tensors(model, manifest))
        try:
            type(model).save_pretrained(model, scratch, **options)
        finally:
            quantizer.tensors_to_save = None
        _describe_in_config(scratch / CONFIG_NAME, model, manifest)
        if not _has_own_tokenizer(folder, manifest):
            copy_tokenizer(model.name_or_path, scratch)
        written = [file.name for file in scratch.iterdir()]
    if push_to_hub:
        name = options.get("repo_id", folder.name)
        repository = HubRepository(name, options.get("token"), options.get("private"))
        repository.upload(folder, written, options.get("commit_message"), create_pr=options.get("create_pr"))


def _layout(model: PreTrainedModel, folder: Path) -> Layout:
    if _CHECKPOINT_FOLDER.fullmatch(folder.name) and find_layers(model, TrainableLayer):
        if not model.training:
            logger.info(
                "%s is a checkpoint with latent weights; any other name gets packed ones.", folder.name
            )
        return "checkpoint"
    return "packed" if stock_obstacle(model) else "compressed-tensors"


def _tensors(model: PreTrainedModel, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    layers = find_layers(model, QuantizedLayer)
    state = model.state_dict(keep_vars=True)
    stay_fp32 = model._keep_in_fp32_modules_strict or ()
    for key, tensor in state.items():
        module, _, leaf = key.rpartition(".")
        module = module.removesuffix(".packed")
        if module in layers and leaf != "bias":
            # Tied layers keep their bits, by which resuming tells a checkpoint from other weights.
            if manifest.layout == "checkpoint" and (module not in manifest.tied_to or leaf == "grid_bits"):
                # Without our package a frozen base must not load, and an extra dimension sees to that.
                is_frozen = leaf == "weight" and layers[module].has_frozen_base
                yield key, tensor.detach().unsqueeze(-1) if is_frozen else tensor.detach()
        elif state.get(model.all_tied_weights_keys.get(key)) is not tensor:
            if manifest.layout != "checkpoint" and is_rounded_on_saving(key, tensor, stay_fp32):
                tensor = tensor.to(getattr(torch, manifest.dtype))
            yield key, tensor.detach()
    if manifest.layout != "checkpoint":
        for name, layer in layers.items():
            if name not in manifest.tied_to:
                for leaf, tensor in pack_layer(layer.quantized(), manifest.layout).items():
                    yield f"{name}.{leaf}", tensor.cpu()


def _describe_in_config(file: Path, model: PreTrainedModel, manifest: Manifest) -> None:
    if manifest.layout == "checkpoint":
        method = model.hf_quantizer.quantization_config.to_dict()
    elif manifest.layout == "packed":
        method = {"quant_method": PACKED_METHOD}
    else:
        method = stock_config(model, manifest)
    config = json.loads(file.read_text(encoding="utf-8"))
    config["quantization_config"] = {**method, MANIFEST_KEY: manifest.to_dict()}
    config["dtype"] = manifest.dtype
    for part in model.config.sub_configs:
        if isinstance(config.get(part), dict):
            config[part]["dtype"] = manifest.dtype
    if model.hf_quantizer.source_uses_cache:
        config["use_cache"] = True  # Trainer switches it off on the live model
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _require_own_state(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> None:
    live = model.state_dict()
    if live.keys() != state_dict.keys() or not all(
        torch.equal(tensor, state_dict[key].to(tensor.device)) for key, tensor in live.items()
    ):
        raise QATError("state_dict differs from the model's own weights: call load_state_dict, then save.")


def _has_own_tokenizer(folder: Path, manifest: Manifest) -> bool:
    """One that the user saved there is kept, unless it came with another model."""
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return False
    if not (folder / CONFIG_NAME).exists():
        return True
    try:
        earlier = read_manifest(folder)
    except QATError:
        return False
    return earlier is not None and earlier.base_model == manifest.base_model


def copy_tokenizer(source: str, folder: Path) -> None:
    try:
        lookups = (
            cached_file(source, n, _raise_exceptions_for_missing_entries=False) for n in _TOKENIZER_FILES
        )
        if source and any(lookups):
            AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(folder)
    except (OSError, ValueError, ImportError) as error:
        logger.warning(
            "The tokenizer was not copied (%s): save it with its save_pretrained.", first_line(error)
        )
