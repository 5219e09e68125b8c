"""Rotary position embeddings, as llama.cpp wants them."""

from collections.abc import Sequence
from typing import Any

import torch
from gguf import MODEL_ARCH, Keys
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_qat.targets.base import Unsupported

DIVISORS_NAME = "rope_freqs.weight"
LONGROPE_NAMES = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
# Dynamic scaling starts only beyond the context length that the file declares.
_USUAL_KINDS = ("default", "dynamic", "linear", "yarn")
_KINDS = {
    MODEL_ARCH.LLAMA: (*_USUAL_KINDS, "llama3"),
    MODEL_ARCH.GEMMA3: ("default", "dynamic", "linear"),
    MODEL_ARCH.PHI3: ("default", "longrope"),
}
# What llama.cpp assumes. None is transformers' own default, which is the same.
_FIXED = {
    "partial_rotary_factor": 1.0,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


def rope_metadata(config: Any, architecture: MODEL_ARCH, head_size: int) -> dict[str, Any]:
    """The config's RoPE as GGUF metadata. Raises `Unsupported` for a scaling that llama.cpp lacks."""
    rope, metadata = config.rope_parameters, {}
    if architecture == MODEL_ARCH.GEMMA3:
        rope, local = rope["full_attention"], rope["sliding_attention"]
        _require_known(local, ["default"])
        metadata[Keys.Rope.FREQ_BASE_SWA] = float(local["rope_theta"])
    settable = ("partial_rotary_factor", "attention_factor") if architecture == MODEL_ARCH.PHI3 else ()
    _require_known(rope, _KINDS.get(architecture, _USUAL_KINDS), settable)

    metadata[Keys.Rope.DIMENSION_COUNT] = int(head_size * (rope.get("partial_rotary_factor") or 1))
    metadata[Keys.Rope.FREQ_BASE] = float(rope["rope_theta"])
    if rope["rope_type"] == "longrope":
        return metadata | {
            Keys.Rope.SCALING_ATTN_FACTOR: float(ROPE_INIT_FUNCTIONS["longrope"](config, "cpu")[1]),
            Keys.Rope.SCALING_ORIG_CTX_LEN: rope["original_max_position_embeddings"],
        }
    if rope["rope_type"] == "linear":
        return metadata | {Keys.Rope.SCALING_TYPE: "linear", Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        return metadata | {
            Keys.Rope.SCALING_TYPE: "yarn",
            Keys.Rope.SCALING_FACTOR: float(rope["factor"] or config.max_position_embeddings / original),
            Keys.Rope.SCALING_ORIG_CTX_LEN: original,
        }
    return metadata


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """Llama 3 and LongRoPE slow each frequency by a factor of its own. llama.cpp takes those as tensors."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return {name: torch.tensor(rope[key], dtype=torch.float32) for key, name in LONGROPE_NAMES.items()}
    if rope.get("rope_type") != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    return {DIVISORS_NAME: rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled}


def interleave_halves(rows: Tensor, head_size: int) -> Tensor:
    """Permutes the rows of q_proj or k_proj for llama.cpp's Llama, which rotates neighbouring rows together.

    Transformers rotates rows i and i + head_size / 2 together.
    """
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def separate_halves(rows: Tensor, head_size: int) -> Tensor:
    """Undoes `interleave_halves`."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _require_known(rope: dict[str, Any], kinds: Sequence[str], settable: Sequence[str] = ()) -> None:
    unknown = [
        key for key, value in _FIXED.items() if rope.get(key) not in (None, value) and key not in settable
    ]
    for key in unknown if rope["rope_type"] in kinds else ["rope_type"]:
        raise Unsupported(f"The GGUF export cannot hold RoPE with {key}={rope[key]!r} for this architecture")
