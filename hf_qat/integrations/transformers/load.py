"""Opens saved models without the caller having to name their class."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from hf_qat.errors import QATError, first_line
from hf_qat.integrations.transformers.config import PackedConfig, QATConfig
from hf_qat.layers.packed import decode_in_bf16
from hf_qat.serialization.classes import language_model_class, load_config, saved_class
from hf_qat.serialization.folder import GET_AGAIN
from hf_qat.serialization.source import HUB_OPTIONS, Source
from hf_qat.serialization.weight_files import require_readable

_OPENING = ("revision", "subfolder", "variant", "trust_remote_code", "attn_implementation", *HUB_OPTIONS)


def load_packed(name_or_path: str | os.PathLike[str] | Source, **options: Any) -> PreTrainedModel:
    """Loads a model that hf_qat saved, and keeps its weights packed.

    `options` go to `from_pretrained`: `dtype`, `device_map`, `revision`, `token` and so on. Without `dtype`
    the model keeps its source's, and decodes on the fast bf16 kernels; with `dtype=torch.float32` the logits
    are those of training.
    """
    source = Source.open(name_or_path, **{key: options.pop(key) for key in _OPENING if key in options})
    source.require_manifest()
    config = load_config(source)
    config.quantization_config = PackedConfig(dequantize=False)
    model = _load_whole(saved_class(source, config), source, config=config, **options)
    if options.get("dtype", options.get("torch_dtype")) in (None, "auto"):
        decode_in_bf16(model)
    return model


def load_float(
    name: str | Source,
    model_class: Any = None,
    config: PreTrainedConfig | None = None,
    device: torch.device | None = None,
) -> PreTrainedModel:
    """A float model, or a saved one dequantized, in fp32. The default class is a causal language model."""
    source = Source.open(name)
    config = config or load_config(source, model_class)
    if source.manifest is not None:
        config.quantization_config = PackedConfig()
    model_class = model_class or language_model_class(source, config)
    return _load_whole(model_class, source, config=config, dtype=torch.float32, **_placed_on(device))


def load_trainable(
    name: str | Source,
    quantization: QATConfig,
    from_pretrained: Callable[..., Any] | None = None,
    device: torch.device | None = None,
) -> PreTrainedModel:
    """A causal language model that is prepared for training, from a float model or one that hf_qat saved.

    `from_pretrained(model_class, name, **options)` replaces the call of the class's own method.
    """
    source = Source.open(name)
    config = load_config(source)
    model_class = language_model_class(source, config)
    if source.manifest is not None:
        config.quantization_config = quantization
        return _load_whole(model_class, source, from_pretrained, config=config, **_placed_on(device))
    options = {"config": config, "quantization_config": quantization, "from_pretrained": from_pretrained}
    options |= _placed_on(device)
    files = source.weight_files()
    if quantization.train_mode != "full" and files and files[0].suffix == ".safetensors":
        return _load_unmapped(model_class, replace(source, files=tuple(files)), options)
    return _load_whole(model_class, source, **options)


def _placed_on(device: torch.device | None) -> dict[str, Any]:
    """Each tensor goes straight to an accelerator, so the host never holds the model."""
    return {} if device is None or device.type == "cpu" else {"device_map": {"": device}}


def _load_unmapped(model_class: Any, source: Source, options: dict[str, Any]) -> PreTrainedModel:
    """Loads without mapping the files, all of whose pages would stay resident beside the frozen weights."""
    require_readable(source.files)
    with ExitStack() as stack:
        opened = [
            stack.enter_context(safe_open(file, framework="pt", backend="pread")) for file in source.files
        ]
        tensors = {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118
        dtype = options["config"].dtype or torch.float32
        model = _load_whole(model_class, source, state_dict=tensors, dtype=dtype, **options)
    model.name_or_path = model.config.name_or_path = source.location
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(
            source.location, **source.download_options()
        )
    return model


def _load_whole(
    model_class: Any, source: Source, from_pretrained: Callable[..., Any] | None = None, **options: Any
) -> PreTrainedModel:
    """Refuses a source that lacks tensors, which transformers would fill with random numbers."""
    load = partial(from_pretrained, model_class) if from_pretrained else model_class.from_pretrained
    wants_report = options.pop("output_loading_info", False)
    # For a GPU, transformers would download kernels, which fails offline. Some have no backward pass.
    options.setdefault("use_kernels", False)
    if source.attn_implementation:
        options["attn_implementation"] = source.attn_implementation
    place = {} if "state_dict" in options else {**source.options(), "variant": source.variant}
    require_readable(source.weight_files())
    try:
        with source.opening():
            name = source.location if place else None
            model, report = load(name, output_loading_info=True, **place, **options)
    except (OSError, SafetensorError) as error:
        raise QATError(
            f"The weights of {source.name} cannot be read ({first_line(error)}): {GET_AGAIN}"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise QATError(
            f"{source.name} lacks {len(missing)} tensors of a {type(model).__name__}, such as {missing[0]}: "
            "give a complete model of that kind."
        )
    return (model, report) if wants_report else model
