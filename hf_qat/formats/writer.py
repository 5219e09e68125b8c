"""The one writer of finished models and checkpoints. It stands in for a prepared model's save_pretrained."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import CONFIG_NAME, cached_file

from hf_qat import ranks
from hf_qat.errors import QATError, first_line
from hf_qat.formats.card import is_ours, write_card
from hf_qat.formats.folder import read_manifest, staged, writing_to
from hf_qat.formats.hub import CARD_NAME, HubRepository
from hf_qat.formats.manifest import MANIFEST_KEY, PACKED_METHOD, Layout, Manifest
from hf_qat.formats.stock import stock_config, stock_obstacle
from hf_qat.formats.tensors import pack_layer
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.adapters import merged
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.leftovers import is_rounded_on_saving
from hf_qat.layers.paging import holding, is_paged
from hf_qat.layers.sharding import Twin, is_sharded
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
    folder = Path(save_directory)
    if folder.is_file():
        raise QATError(f"{folder} is a file: give a folder to save the model in.")
    if is_sharded(model) and state_dict is None:  # every rank calls, and has to help with the gathering
        twin = Twin(model).model
        if is_main_process and ranks.is_first():
            _write(twin, folder, push_to_hub, options)
        else:
            for block in find_blocks(twin).values():
                with holding(block):
                    pass
        ranks.wait()
    elif is_main_process and ranks.is_first():
        if is_sharded(model):
            model = Twin(model, state_dict).model
        elif state_dict is not None:
            _require_own_state(model, state_dict)
        with merged(model):
            _write(model, folder, push_to_hub, options)


def push_to_hub(model: PreTrainedModel, repo_id: str, **options: Any) -> None:
    """The stock method would put an empty card in the place of ours."""
    folder = tempfile.mkdtemp(
        prefix="hf_qat-"
    )  # it stays if the upload fails, for the command that retries it
    save_pretrained(model, folder, push_to_hub=True, repo_id=repo_id, **options)
    shutil.rmtree(folder)


def is_checkpoint(folder: Path) -> bool:
    return bool(_CHECKPOINT_FOLDER.fullmatch(folder.name))


def _write(model: PreTrainedModel, folder: Path, push_to_hub: bool, options: dict[str, Any]) -> None:
    quantizer = model.hf_quantizer
    manifest = replace(quantizer.manifest, layout=_layout(model, folder))
    options.setdefault("save_original_format", False)  # the manifest and Trainer's resume use live names
    with writing_to(folder), staged(folder) as scratch:
        quantizer.tensors_to_save = dict(_tensors(model, manifest))
        try:
            type(model).save_pretrained(model, scratch, **options)
        finally:
            quantizer.tensors_to_save = None
        _describe_in_config(scratch / CONFIG_NAME, model, manifest)
        if not _has_own_tokenizer(folder, manifest):
            copy_tokenizer(model.name_or_path, scratch)
        if manifest.layout != "checkpoint" and is_ours(folder / CARD_NAME):
            write_card(scratch, manifest)
        written = [file.name for file in scratch.iterdir()]
    if push_to_hub:
        name = options.get("repo_id", folder.name)
        repository = HubRepository(name, options.get("token"), options.get("private"))
        details = map(options.get, ("commit_message", "revision", "create_pr"))
        repository.upload(folder, {*written, CARD_NAME}, *details)


def _layout(model: PreTrainedModel, folder: Path) -> Layout:
    layers = find_layers(model, TrainableLayer).values()
    if is_checkpoint(folder) and layers and all(layer.adapter is None for layer in layers):
        if not model.training:
            logger.info(
                "%s is a checkpoint with latent weights; any other name gets packed ones.", folder.name
            )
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
                # Without our package a frozen base must not load, and an extra dimension sees to that.
                is_frozen = leaf == "weight" and layers[module].has_frozen_base
                yield key, tensor.unsqueeze(-1) if is_frozen else tensor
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
    if manifest.tied_to and model.hf_quantizer.source_ties_embeddings:
        config["tie_word_embeddings"] = True  # PEFT's merging takes two computed weights for untied ones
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
