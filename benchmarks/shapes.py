"""The configs of large models. With random weights they take the same time and room as the real ones."""

from typing import Any

CEREBRAS_1_3B: dict[str, Any] = {
    "n_layer": 24,
    "n_embd": 2048,
    "n_head": 16,
    "n_inner": 8192,
    "n_positions": 2048,
    "activation_function": "gelu",
}
LLAMA_8B: dict[str, Any] = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
QWEN3_30B_A3B: dict[str, Any] = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151_936,
}
