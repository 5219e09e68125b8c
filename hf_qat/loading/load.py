"""Opens saved models without the caller having to name their class."""

import os
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from hf_qat.errors import QATError, first_line
from hf_qat.formats.folder import read_manifest, require_manifest
from hf_qat.loading.config import PackedConfig, QATConfig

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


def load_trainable(name: str, quantization: QATConfig) -> PreTrainedModel:
    """A causal language model for training, from float weights or from ours."""
    if read_manifest(name) is None:
        return _load_whole(AutoModelForCausalLM, name, quantization_config=quantization)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.quantization_config = quantization
    return _load_whole(AutoModelForCausalLM, name, config=config)


def _load_whole(model_class: Any, name: str, **options: Any) -> PreTrainedModel:
    options.setdefault("trust_remote_code", False)
    try:
        model, report = model_class.from_pretrained(name, output_loading_info=True, **options)
    except (OSError, SafetensorError) as error:
        raise QATError(
            f"The weights of {name} cannot be read ({first_line(error)}): copy or download the model again."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise QATError(
            f"{name} lacks {len(missing)} tensors of a {type(model).__name__}, such as {missing[0]}: "
            "give a complete model of that kind."
        )
    return model
