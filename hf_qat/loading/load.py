"""Opens saved models without the caller having to name their class."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
)

from hf_qat.errors import QATError, first_line
from hf_qat.formats.folder import read_manifest, require_manifest, safetensors_files
from hf_qat.layers.states import make_float
from hf_qat.loading.config import PackedConfig, QATConfig
from hf_qat.log import silenced

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def load_packed(name_or_path: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """Loads a model that hf_qat saved, and keeps its weights packed.

    `options` go to `from_pretrained`: `dtype`, `device_map`, `revision`, `token` and so on. The INT4 kernels
    are fast with `dtype=torch.bfloat16`; with `torch.float32` the logits are those of training.
    """
    name = os.fspath(name_or_path)
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    require_manifest(name, **hub_options)
    config = AutoConfig.from_pretrained(
        name, trust_remote_code=options.get("trust_remote_code", False), **hub_options
    )
    config.quantization_config = PackedConfig(dequantize=False)
    model_class = getattr(transformers, config.architectures[0], AutoModelForCausalLM)
    return _load_whole(model_class, name, config=config, **options)


def load_float(name: str, model_class: Any = AutoModelForCausalLM) -> PreTrainedModel:
    """A float model, or one of ours expanded to float, in fp32."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if read_manifest(name) is not None:
        config.quantization_config = PackedConfig()
    return _load_whole(model_class, name, config=config, dtype=torch.float32)


def load_narrow(name: str) -> PreTrainedModel:
    """A float model that computes in fp32, but holds its blocks' weights in fp16. Ours is loaded as usual."""
    if read_manifest(name) is not None:
        return load_float(name)
    with silenced():
        model = load_trainable(name, QATConfig(bits=8, train_mode="scales"))
    make_float(model)
    return model


def load_trainable(name: str, quantization: QATConfig) -> PreTrainedModel:
    """A causal language model for training, from float weights or from ours."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if read_manifest(name) is not None:
        config.quantization_config = quantization
        return _load_whole(AutoModelForCausalLM, name, config=config)
    if quantization.train_mode != "full" and (files := safetensors_files(name)):
        return _load_unmapped(name, files, config, quantization)
    return _load_whole(AutoModelForCausalLM, name, quantization_config=quantization)


def _load_unmapped(name: str, files: list[Path], config: Any, quantization: QATConfig) -> PreTrainedModel:
    """Transformers maps the files, and all their pages would stay resident beside the narrower copy."""
    with _reading(name), ExitStack() as stack:
        opened = [stack.enter_context(safe_open(file, framework="pt", backend="pread")) for file in files]
        tensors = {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118
        options = {
            "config": config,
            "dtype": config.dtype or torch.float32,
            "quantization_config": quantization,
        }
        model = _load_whole(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], name, state_dict=tensors, **options)
    model.name_or_path = model.config.name_or_path = name
    model.hf_quantizer.manifest = replace(model.hf_quantizer.manifest, base_model=name)
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise QATError(
            f"The weights of {name} cannot be read ({first_line(error)}): copy or download the model again."
        ) from error


def _load_whole(model_class: Any, name: str, **options: Any) -> PreTrainedModel:
    options.setdefault("trust_remote_code", False)
    with _reading(name):
        source = None if "state_dict" in options else name
        model, report = model_class.from_pretrained(source, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise QATError(
            f"{name} lacks {len(missing)} tensors of a {type(model).__name__}, such as {missing[0]}: "
            "give a complete model of that kind."
        )
    return model
