"""Shrinks an architecture's default config, by the names of its fields."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 128
_LAYERS = r"(num_hidden|num|n|encoder|decoder|num_encoder|num_decoder)_layers?|depth|num_blocks"
_SIZES = {
    r".*vocab.*|codebook_size": VOCABULARY,
    r"(.*_)?(bos|eos|pad|sep|cls|start|end|bo[ia]|eo[ia]|image|video|audio)_token_(id|index)": 0,
    r"index(er)?_(kv|num)_heads": 1,
    r"attention_hidden_size": 128,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"mamba_(n_heads|num_heads)|n_mamba_heads": 8,
    r".*(head_dim|d_head|dim_head|head_size|headdim|d_kv|kv_channels)": 16,
    r".*heads?|num_query_groups": 4,
    r"mamba_d_ssm": 128,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size)": 64,
    r".*(hidden_size.*|embed.*_(dim|size)|d_model|n_embd|emb_dim|lru_width|hidden_dim)": 64,
    r"(vision|projector)_(in|out)put_dim|mm_embed_dim|mm_posemb_size|num_position_embeddings": 64,
    r".*_(low)?rank": 32,
    r"num_experts_per_tok(en)?|moe_(top)?_?k|top_k(_experts)?|experts_per_token|zero_expert_num": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers|num_expert_group": 1,
    r".*(state_size|d_state|chunk_size|index_topk|sliding_window)": 16,
    r"max_position_embeddings|n_positions|max_seq_len|n_ctx|context_length": 128,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
# What these need beyond their names, for the float model to be valid.
_EXTRAS: dict[str, dict[str, Any]] = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"]},
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "mamba", "hybrid"],
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_configs(model_type: str) -> Iterator[PreTrainedConfig]:
    """Tiny configs to try, the most varied first, since field names do not show which depend on which."""
    kind = CONFIG_MAPPING[model_type]
    for layers, sets_patterns in (2, True), (4, False), (6, False):
        for sets_unset in (False, True):
            with suppress(Exception):
                yield kind(
                    **_changes(kind(), layers, sets_patterns, sets_unset) | _EXTRAS.get(model_type, {})
                )
    for sections in [2, 3, 3], [2, 1, 1]:  # of a head's frequencies, for time, height and width
        with suppress(Exception):
            changes, rope = _changes(kind(), 2, True, False), kind().text_config.rope_parameters
            changes["text_config"]["rope_parameters"] = {**rope, "mrope_section": sections}
            yield kind(**changes)


def _changes(config: PreTrainedConfig, layers: int, sets_patterns: bool, sets_unset: bool) -> dict[str, Any]:
    fields = {k: v for k, v in vars(config).items() if not k.startswith("_")}
    depth = next((v for k, v in fields.items() if re.fullmatch(_LAYERS, k) and type(v) is int), None)
    changes: dict[str, Any] = {"is_decoder": True} if "is_decoder" in fields else {}
    for name, value in fields.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            inner = _changes(value, layers, sets_patterns, sets_unset)
            changes[name] = {"model_type": value.model_type, **inner} if value.model_type else inner
        elif type(value) is int and re.fullmatch(_LAYERS, name):
            changes[name] = layers
        elif isinstance(value, list | tuple) and len(value) == depth and size is not None:
            changes[name] = [size] * layers
        elif isinstance(value, list | tuple) and len(value) == depth and sets_patterns:
            changes[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif name == "qk_head_dim" or size is None:
            continue
        elif (type(value) is int and value > 0) or (value is None and sets_unset):
            changes[name] = size
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)  # it is derived from other fields
    return changes
