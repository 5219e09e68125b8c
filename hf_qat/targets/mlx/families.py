"""The architectures that mlx-lm computes as transformers does, and the config and names that it reads."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from transformers import PreTrainedModel

from hf_qat.layers.experts import find_experts
from hf_qat.targets.base import Unsupported
from hf_qat.targets.decoders import (
    CAUSAL,
    STATIC_ROPES,
    SWIGLU,
    TANH_GELU,
    Decoder,
    require_decoder,
    require_values,
    ropes_of,
    windows_of,
)

_ROPES = (*STATIC_ROPES, "dynamic")
_NO_BIAS = {"attention_bias": (False,)}
_GEMMA3 = {
    "hidden_activation": TANH_GELU,
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
}
_GPT2 = {
    "activation_function": TANH_GELU,
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
DECODERS = {
    "LlamaForCausalLM": Decoder(SWIGLU, _ROPES),
    "MistralForCausalLM": Decoder(SWIGLU, _ROPES),
    "MixtralForCausalLM": Decoder(SWIGLU, ("default",)),
    "Qwen2ForCausalLM": Decoder(SWIGLU, _ROPES),
    "Qwen3ForCausalLM": Decoder(SWIGLU | _NO_BIAS, _ROPES),
    "Qwen3MoeForCausalLM": Decoder(SWIGLU | _NO_BIAS, ("default",)),
    # For LongRoPE, mlx-lm takes the long factors even in a short text.
    "Phi3ForCausalLM": Decoder(SWIGLU, ("default",)),
    "Gemma3ForCausalLM": Decoder({**_GEMMA3, **_NO_BIAS, **CAUSAL}, ("default", "linear")),
    "GPT2LMHeadModel": Decoder(_GPT2),
}
_WITHOUT_HEAD_DIM = ("mixtral", "qwen2", "phi3")
# What mlx-lm assumes. None is transformers' own default, which is the same.
_FIXED_ROPE = {
    "partial_rotary_factor": 1.0,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}
_STACKS = ("gate_proj", "up_proj", "down_proj")


def require_family(model: PreTrainedModel) -> None:
    require_decoder("MLX", model, DECODERS)
    config, kind = model.config, model.config.model_type
    fixed: dict[str, tuple[Any, ...]] = {}
    if kind in _WITHOUT_HEAD_DIM:
        fixed["head_dim"] = (config.hidden_size // config.num_attention_heads, None)
    if kind == "gpt2":
        fixed["n_inner"] = (None, 4 * config.hidden_size)
    if kind == "gemma3_text":
        period, blocks = _window_period(config), range(1, config.num_hidden_layers + 1)
        fixed["layer_types"] = (["sliding_attention" if n % period else "full_attention" for n in blocks],)
    elif any(windows_of(config)):
        fixed["sliding_window"] = (None,)
    require_values("MLX", model, fixed)
    for layers, rope in ropes_of(config).items():
        assumed = _FIXED_ROPE | ({"rope_type": "default"} if layers == "sliding_attention" else {})
        for key, value in assumed.items():
            if rope.get(key) not in (None, value) and (kind, key) != ("phi3", "partial_rotary_factor"):
                raise Unsupported(f"MLX cannot run RoPE with {key}={rope[key]!r} in a {type(model).__name__}")


def config_fields(model: PreTrainedModel) -> dict[str, Any]:
    """What mlx-lm needs beside config.json. It ignores `rope_parameters`, and has defaults of its own."""
    config, ropes = model.config, ropes_of(model.config)
    fields: dict[str, Any] = {"tie_word_embeddings": bool(model.all_tied_weights_keys)}
    if not ropes:
        return fields | {"n_ctx": config.n_positions}
    if config.model_type == "gemma3_text":
        fields["rope_local_base_freq"] = ropes["sliding_attention"]["rope_theta"]
        fields["sliding_window_pattern"] = _window_period(config)
    if config.model_type == "qwen3_moe":
        fields["num_experts"] = config.num_experts
    rope = {
        key: value for key, value in (ropes.get(None) or ropes["full_attention"]).items() if value is not None
    }
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", config.max_position_embeddings / rope["original_max_position_embeddings"])
    if rope["rope_type"] != "default":
        fields["rope_scaling"] = rope
    return fields | {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}


def module_names(model: PreTrainedModel) -> Mapping[str, str]:
    """mlx-lm's name for each module. One projection of all the experts in a block is one module there."""
    names = {name: name for name, _ in model.named_modules()}
    for parent, module in find_experts(model).items():
        stacked = parent.removesuffix("experts") + "switch_mlp"
        for layer, stack in zip(chain(*(each.layers for each in module.fused)), _STACKS, strict=True):
            names |= {f"{parent}.{n}.{layer}": f"{stacked}.{stack}" for n in range(len(module.experts))}
    old, new = (
        (".mlp.", ".block_sparse_moe.")
        if model.config.model_type == "mixtral"
        else ("transformer.", "model.")
    )
    return {ours: theirs.replace(old, new) for ours, theirs in names.items()}


def is_stack(name: str) -> bool:
    return ".switch_mlp." in name


def _window_period(config: Any) -> int:
    """In each run of this many blocks, all but the last have a sliding window."""
    kinds = config.layer_types
    return kinds.index("full_attention") + 1 if "full_attention" in kinds else len(kinds)
