"""Saves and restores a quantized `PeftModel`, whose adapters fit only their own calibrated base."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_NAME, find_adapter_config_file

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.grids.latent import BASES
from hf_qat.integrations.peft.float_adapters import (
    is_adapted,
    note_adapted,
    replaces_scaled_parts,
    widen_first_grids,
)
from hf_qat.integrations.peft.lora import MERGE_FIRST, inner_model
from hf_qat.integrations.private_names import cached_file_if_present
from hf_qat.layers.channel_scales import knows_scaling
from hf_qat.layers.trainable import trainable_layers
from hf_qat.serialization.atomic import atomic_file, give_usual_permissions, writing_to
from hf_qat.serialization.folder import CARD_NAME
from hf_qat.serialization.lineage import ADAPTED
from hf_qat.serialization.writer import is_checkpoint

_MARK = "hf_qat_adapter_checkpoint"
_OF_ADAPTERS = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")
_HUB_OPTIONS = {"subfolder", "revision", "token", "cache_dir", "local_files_only"}


def save_pretrained(
    wrapper: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """Writes the merged, packed model. A checkpoint folder gets the adapters and the whole state instead."""
    folder = Path(save_directory)
    if not (is_main_process and ranks.is_first()):
        return
    if not is_checkpoint(folder):
        active = set(wrapper.active_adapters)
        if set(options.pop("selected_adapters", None) or active) != active:
            raise QATError(
                "The saved model has the active adapters merged in, not selected_adapters: call set_adapter."
            )
        inner_model(wrapper).save_pretrained(folder, **options)
        return
    with writing_to(folder):
        had_card = (folder / CARD_NAME).exists()
        type(wrapper).save_pretrained(wrapper, str(folder), **{**options, "safe_serialization": True})
        if not had_card:  # PEFT's names the float model as the base, by its local path
            (folder / CARD_NAME).unlink(missing_ok=True)
        for file in folder.rglob(ADAPTER_CONFIG_NAME):  # it must not load on the float model by itself
            config = {**json.loads(file.read_text(encoding="utf-8")), "base_model_name_or_path": None}
            file.write_text(json.dumps(config, indent=2), encoding="utf-8")
        marks = [_MARK, ADAPTED] if is_adapted(inner_model(wrapper)) else [_MARK]
        with atomic_file(folder / SAFE_WEIGHTS_NAME) as draft:
            save_file(_unshared(wrapper.state_dict()), draft, {"format": "pt", **dict.fromkeys(marks, "1")})
        for file in list(folder.rglob("*.safetensors")):
            give_usual_permissions(file)


def load_adapter(
    wrapper: Any, model_id: str | os.PathLike[str], adapter_name: str, *args: Any, **options: Any
) -> Any:
    """Loads an adapter of the float model, or that of a QAT checkpoint together with its calibrated base."""
    model, hub_options = inner_model(wrapper), {key: options[key] for key in options.keys() & _HUB_OPTIONS}
    load = partial(type(wrapper).load_adapter, wrapper, model_id, adapter_name, *args, **options)
    config = wrapper.peft_config.get(adapter_name)  # one that the caller gave need not be in the folder
    if config is None or find_adapter_config_file(os.fspath(model_id), **hub_options):
        config = type(next(iter(wrapper.peft_config.values()))).from_pretrained(model_id, **hub_options)
    if not config.base_model_name_or_path and (base := _base_file(os.fspath(model_id), hub_options)):
        result = load()
        _restore_base(wrapper, base, adapter_name)
        return result
    if not knows_scaling(model):
        raise QATError(
            f"{model_id} does not fit a model whose channels an earlier calibration has scaled: load it onto "
            f"the float model opened with a QATConfig, or {MERGE_FIRST}"
        )
    is_calibrated = any(layer.calibrated for layer in trainable_layers(model).values())
    if is_calibrated and replaces_scaled_parts(model, config):
        raise QATError(
            f"{model_id} replaces biases or norms that calibration has scaled: load it before that."
        )
    result = load()
    widen_first_grids(model)
    note_adapted(model)
    if result.unexpected_keys:
        raise QATError(f"The model has no place for {result.unexpected_keys[0]} of {model_id}: {MERGE_FIRST}")
    return result


def _base_file(name: str, hub_options: dict[str, Any]) -> str | None:
    """The weight file of the QAT checkpoint that holds an adapter. A named adapter lies one folder deeper."""
    subfolder = Path(hub_options.get("subfolder") or "")
    places = [(name, subfolder), (name, subfolder.parent)]
    if Path(name).is_dir():
        folder = Path(name).resolve() / subfolder
        places = [(str(folder), Path()), (str(folder.parent), Path())]
    for place, within in places:
        looking = {**hub_options, "subfolder": "/".join(within.parts)}
        file = cached_file_if_present(place, SAFE_WEIGHTS_NAME, **looking)
        if file is not None:
            with safe_open(file, framework="pt") as tensors:
                if _MARK in (tensors.metadata() or {}):
                    return file
    if any(is_checkpoint(Path(place, within)) for place, within in places):
        raise QATError(f"{name} lacks {SAFE_WEIGHTS_NAME}, the base of its adapter: restore the file.")
    return None


def _restore_base(wrapper: Any, file: str, adapter_name: str) -> None:
    """Loads a checkpoint's calibrated base, even if other layers have adapters now than had them then."""
    model, live = inner_model(wrapper), wrapper.state_dict()
    keys = {_unwrapped(key): key for key in live if not _OF_ADAPTERS.search(key)}
    with safe_open(file, framework="pt") as tensors:
        stored = [key for key in tensors.keys() if _unwrapped(key) in keys]  # noqa: SIM118
        state = {keys[_unwrapped(key)]: tensors.get_tensor(key) for key in stored}
        was_adapted = ADAPTED in tensors.metadata()
    grids = [key for key in state if key.rpartition(".")[2] in BASES.values()]
    others = wrapper.peft_config.keys() - {adapter_name}
    if others and not all(torch.equal(state[key], live[key].cpu()) for key in grids):
        wrapper.delete_adapter(adapter_name)
        raise QATError(
            f"{Path(file).parent} brings another calibration than the adapter {min(others)!r} rests on: "
            "open it on a model of its own, with PeftModel.from_pretrained."
        )
    wrapper.load_state_dict(state, strict=False)
    if was_adapted:
        note_adapted(model)


def _unwrapped(key: str) -> str:
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", key)


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies tied tensors, because safetensors refuses two names for one tensor."""
    first = {tensor.data_ptr(): key for key, tensor in reversed(state.items())}
    return {key: (t if first[t.data_ptr()] == key else t.clone()).contiguous() for key, t in state.items()}
