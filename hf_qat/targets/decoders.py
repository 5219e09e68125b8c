"""Checks that a runtime's own code for a decoder computes what transformers does."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel

from hf_qat.targets.base import Unsupported

TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
SWIGLU = {"hidden_act": ("silu", "swish")}
CAUSAL = {"use_bidirectional_attention": (None, False)}
STATIC_ROPES = ("default", "linear", "yarn", "llama3")
"""The kinds of RoPE whose frequencies do not depend on the text's length."""
_WITHOUT_WINDOWS = ("llama", "gemma", "gpt2")
"""Transformers ignores a `sliding_window` that their config has kept from another model's."""


@dataclass(frozen=True)
class Decoder:
    """What a runtime assumes of one class of model."""

    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Config fields that it has no setting for, with the values that it assumes."""
    ropes: tuple[str, ...] = STATIC_ROPES


def require_decoder(runtime: str, model: PreTrainedModel, decoders: Mapping[str, Decoder]) -> None:
    """Raises `Unsupported` unless the model is one of the `decoders`, which go by class name."""
    name = type(model).__name__
    if name not in decoders:
        known = ", ".join(each.removesuffix("ForCausalLM").removesuffix("LMHeadModel") for each in decoders)
        raise Unsupported(f"The {runtime} export holds causal language models ({known}), not a {name}")
    if model.is_remote_code():
        raise Unsupported(f"{runtime} would run the usual {name}, and this model has other code")
    require_values(runtime, model, decoders[name].fixed)
    for rope in ropes_of(model.config).values():
        if rope["rope_type"] not in decoders[name].ropes:
            raise Unsupported(f"{runtime} cannot run a {name} with rope_type={rope['rope_type']!r}")


def require_values(runtime: str, model: PreTrainedModel, fixed: Mapping[str, tuple[Any, ...]]) -> None:
    for key, values in fixed.items():
        if (found := getattr(model.config.get_text_config(), key, values[0])) not in values:
            name = type(model).__name__
            raise Unsupported(f"{runtime} runs a {name} with {key}={values[0]!r}, and this one has {found!r}")


def ropes_of(config: Any) -> dict[str | None, dict[str, Any]]:
    """The parameters of RoPE by layer type, or under None if all layers share them."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return {None: ropes} if "rope_type" in ropes else ropes


def windows_of(config: Any) -> list[int | None]:
    """Each block's sliding window. None where it has none, or one that spans the whole context."""
    window = None if config.model_type in _WITHOUT_WINDOWS else getattr(config, "sliding_window", None)
    window = window if window and window < config.max_position_embeddings else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def logit_cap(config: Any) -> float | None:
    return getattr(config, "final_logit_softcapping", None) if config.model_type.startswith("gemma") else None


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
