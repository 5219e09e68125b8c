"""The models and settings on both sides of each rule of `target="vllm"`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.serving.saving import Tensors


@dataclass(frozen=True)
class Case:
    architecture: str
    """One of the tests' tiny models."""
    settings: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    """To its config."""
    draft: Callable[[Tensors], Tensors] | None = None
    export: str | None = None


def _copied(tensors: Tensors, old: str, new: str) -> Tensors:
    return {new + name.removeprefix(old): each * 2 for name, each in tensors.items() if name.startswith(old)}


def _random(prefix: str, shapes: dict[str, tuple[int, ...]]) -> Tensors:
    return {f"{prefix}{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def _qwen_draft(tensors: Tensors) -> Tensors:
    norms = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), (64,))
    own = _random("mtp.", {"fc": (64, 128), **norms})
    return own | _copied(tensors, "model.language_model.layers.1.", "mtp.layers.0.")


def _deepseek_draft(tensors: Tensors) -> Tensors:
    """It is stored as one more layer, as GLM's is."""
    norms = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (64,))
    tables = dict.fromkeys(("embed_tokens", "shared_head.head"), (257, 64))
    own = _random("model.layers.2.", {"eh_proj": (64, 128), **norms, **tables})
    return own | _copied(tensors, "model.layers.1.", "model.layers.2.")


def _eight_bits(*patterns: str) -> dict[str, Any]:
    return {"overrides": {pattern: {"bits": 8} for pattern in patterns}}


_WIDE = {"hidden_size": 128}
_UNPADDED = {"hidden_size": 256, "moe_intermediate_size": 128}
"""vLLM pads narrower MXFP4 experts, which then differ in shape from their float twins."""
_W8A8 = {"bits": 8, "activations": "int8"}
_ASYMMETRIC = {"symmetric": False}

APPROVED = {
    "llama": Case("llama"),
    "llama-untied": Case("llama-untied"),
    "qwen3": Case("qwen3"),
    "qwen3-moe": Case("qwen3_moe"),
    "mixtral": Case("mixtral"),
    "deepseek": Case("deepseek_v3"),
    "gemma3-vision": Case("gemma3_vision"),
    "qwen3.5-vision": Case("qwen3_5_vision"),
    "llava": Case("llava"),
    "8-bits": Case("llama", {"bits": 8}),
    "per-channel": Case("qwen3", {"group_size": -1}),
    "groups-of-32": Case("qwen3", {"group_size": 32}),
    "groups-of-128": Case("qwen3", {"group_size": 128}, {**_WIDE, "head_dim": 32}),
    "asymmetric": Case("llama", _ASYMMETRIC),
    "asymmetric-per-channel": Case("qwen3", {**_ASYMMETRIC, "group_size": -1}),
    "w8a8": Case("llama", _W8A8),
    "w8a8-static": Case("qwen3", {"bits": 8, "activations": "int8-static"}),
    "mixed-llama": Case("llama", _eight_bits("o_proj", "layers.0.mlp")),
    "mixed-mixtral": Case("mixtral", _eight_bits("self_attn")),
    "mixed-deepseek": Case("deepseek_v3", _eight_bits("shared_experts", "q_a_proj", "kv_a_proj_with_mqa")),
    "mixed-gemma3-vision": Case("gemma3_vision", _eight_bits("language_model.layers.0.mlp")),
    "mixed-qwen3.5-vision": Case("qwen3_5_vision", _eight_bits("in_proj_qkv", "in_proj_z")),
    "float-layers": Case("llama", {"modules_to_not_convert": ["layers.0.self_attn", "down_proj"]}),
    "float-layers-gemma3-vision": Case("gemma3_vision", {"modules_to_not_convert": ["layers.1.mlp"]}),
    "wide-experts": Case("qwen3_moe", {}, _WIDE),
    "wide-experts-per-channel": Case("mixtral", {"bits": 8}, _WIDE),
    "8-bit-experts": Case("mixtral", {"bits": 8, "group_size": 32}),
    "asymmetric-but-experts": Case(
        "qwen3_moe", {**_ASYMMETRIC, "overrides": {"experts": {"symmetric": True}}}
    ),
    "mtp-qwen3.5": Case("qwen3_5_vision", {}, {"mtp_num_hidden_layers": 1}, _qwen_draft),
    "mtp-deepseek": Case("deepseek_v3", {}, {"num_nextn_predict_layers": 1}, _deepseek_draft),
    **{
        f"{grid}{suffix}{kind}": Case(architecture, {"grid": grid, "activations": activations}, changes)
        for grid in ("nvfp4", "mxfp4")
        for suffix, activations in (("", None), ("-w4a4", "fp4"))
        for kind, architecture, changes in (("", "llama", {}), ("-experts", "qwen3_moe", _UNPADDED))
    },
    "nvfp4-w4a4-deepseek": Case("deepseek_v3", {"grid": "nvfp4", "activations": "fp4"}),
    "nvfp4-w4a4-qwen3.5-vision": Case("qwen3_5_vision", {"grid": "nvfp4", "activations": "fp4"}),
    "gptq-llama": Case("llama", export="gptq"),
    "gptq-gemma3-vision": Case("gemma3_vision", export="gptq"),
}
REFUSED = {
    "2-bits": Case("llama", {"bits": 2}),
    "3-bits": Case("llama", {"bits": 3}),
    "5-bits": Case("llama", {"bits": 5}),
    "6-bits": Case("llama", {"bits": 6}),
    "asymmetric-8-bits": Case("llama", {**_ASYMMETRIC, "bits": 8}),
    "groups-of-16": Case("llama", {"group_size": 16}),
    "w4a8": Case("llama", {"activations": "int8"}),
    "tied-embeddings": Case("llama", {"embedding_bits": 4}),
    "untied-embeddings": Case("llama-untied", {"embedding_bits": 4}),
    "quantized-tower": Case("gemma3_vision", _eight_bits("vision_tower.encoder")),
    "gpt2": Case("gpt2"),
    "gpt-oss": Case("gpt_oss"),
    "asymmetric-experts": Case("qwen3_moe", _ASYMMETRIC),
    "w8a8-experts": Case("qwen3_moe", _W8A8),
    "float-experts": Case("qwen3_moe", {"modules_to_not_convert": ["experts"]}),
    "narrow-experts-per-channel": Case("mixtral", {"bits": 8}),
    "unlike-experts": Case("qwen3_moe", _eight_bits("down_proj")),
    "unlike-qkv": Case("qwen3", _eight_bits("v_proj")),
    "unlike-gate-up": Case("llama", {"modules_to_not_convert": ["up_proj"]}),
    "unlike-in-proj-z": Case("qwen3_5_vision", _eight_bits("in_proj_z")),
    "unlike-in-proj-a": Case("qwen3_5_vision", _eight_bits("in_proj_a")),
    "unlike-q-a-proj": Case("deepseek_v3", _eight_bits("q_a_proj")),
}
