"""Which config and model class a source is opened with: transformers' own, or the code that came with it."""

import json
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from hf_qat.errors import QATError, first_line
from hf_qat.integrations.private_names import meta_model
from hf_qat.layers.experts import split_experts
from hf_qat.serialization.folder import own_auto_class
from hf_qat.serialization.source import Source

_MULTIMODAL = {
    *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values(),
}


def load_config(source: Source, model_class: Any = None) -> PreTrainedConfig:
    """The source's config. With a `model_class` it is that class's, which may be only the text part."""
    source.require_trust()
    try:
        if getattr(model_class, "config_class", None):
            return model_class.config_class.from_pretrained(source.location, **source.download_options())
        return AutoConfig.from_pretrained(source.location, **source.options())
    except Exception as error:  # configs validate their fields with kinds of their own
        if "auto_map" in source.config() and not source.trust_remote_code:
            raise QATError(
                f"{source.name} comes with its own code: read that, and pass --trust_remote_code, or "
                "trust_remote_code=True in Python."
            ) from error
        raise QATError(
            f"The config.json of {source.name} is not one that transformers knows ({first_line(error)}): "
            "mend it, or upgrade transformers."
        ) from error


def saved_class(source: Source, config: PreTrainedConfig) -> Any:
    """The class that saved the source."""
    name = (config.architectures or [""])[0]
    own = _own_class(source, own_auto_class(source.config()))
    return own or getattr(transformers, name, None) or language_model_class(source, config)


def language_model_class(source: Source, config: PreTrainedConfig) -> Any:
    """The class of a causal language model with all that the source has beside it, such as a vision tower."""
    for auto_class in ("AutoModelForImageTextToText", "AutoModelForCausalLM"):
        if own := _own_class(source, auto_class):
            return own
    name = (config.architectures or [""])[0]
    if name in _MULTIMODAL and not config.is_encoder_decoder:
        return getattr(transformers, name)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise QATError(f"{source.name} is not a causal language model: use QATConfig from Python.")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def saved_skeleton(source: Source) -> PreTrainedModel:
    """The float model of the class that saved the source, in fp32 on the meta device."""
    config = load_config(source)
    vars(config).pop("quantization_config", None)
    return meta_model(saved_class(source, config), config, dtype=torch.float32)


def skeleton_of(config: dict[str, Any], model: PreTrainedModel) -> PreTrainedModel | None:
    """The model that a config.json describes, on the meta device, with its experts split.

    None if its class is neither that of `model` nor one that transformers can build here.
    """
    name = (config.get("architectures") or [""])[0]
    kinds = (kind for kind in type(model).__mro__ if kind.__name__ == name)
    kind: Any = next(kinds, None) or getattr(transformers, name, None)
    if kind is None or kind.config_class is None:
        return None
    fields = json.loads(json.dumps(config), object_hook=_with_special_floats)
    fields.pop("quantization_config", None)
    try:
        skeleton = meta_model(kind, kind.config_class.from_dict(fields), dtype=torch.float32)
    except ImportError:  # a tower may need a package that its language model does not
        return None
    split_experts(skeleton)
    return skeleton


def _own_class(source: Source, auto_class: str | None) -> Any:
    reference = source.config().get("auto_map", {}).get(auto_class)
    if not (source.trust_remote_code and reference):
        return None
    try:
        found = get_class_from_dynamic_module(reference, source.location, **source.download_options())
    except (OSError, ImportError, AttributeError) as error:
        raise QATError(
            f"The code of {source.name} cannot be run ({first_line(error)}): restore {reference}, and "
            "install what it imports."
        ) from error
    found.register_for_auto_class(auto_class)  # so that saving copies the code
    return add_generation_mixin_to_remote_model(found)


def _with_special_floats(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes it as an object."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
