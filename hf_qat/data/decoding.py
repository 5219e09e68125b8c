"""A key-value cache and an attention function that speed up decoding of many sequences at once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hf_qat.integrations.private_names import attention_implementation
from hf_qat.kernels.device import ambient_dtype

_ATTENTION = "hf_qat_decoding"


def decoding_bytes(model: PreTrainedModel, length: int, dtype: torch.dtype) -> int:
    """The memory that decoding one sequence takes: its key-value cache, hidden states and logits."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    cached_width = 2 * head_width * (getattr(config, "num_key_value_heads", None) or heads)
    per_token = config.num_hidden_layers * cached_width * dtype.itemsize
    return length * (per_token + 4 * config.hidden_size) + 4 * config.vocab_size


def preallocated_cache(model: PreTrainedModel, length: int) -> DynamicCache:
    """A cache for `length` tokens. Sliding-window and recurrent layers keep their own, which are bounded."""
    cache = DynamicCache(config=model.config)
    cache.layers = [
        _PreallocatedLayer(length) if type(part) is DynamicLayer else part for part in cache.layers
    ]
    return cache


class _PreallocatedLayer(DynamicLayer):
    """Appends without copying, unlike the dynamic cache, and shows only what is filled, unlike the static."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not self._buffers:
            self.lazy_initialization(keys, values)
            # In any other dtype, autocast would copy the whole cache for every token.
            dtype = ambient_dtype(keys.device, keys.dtype)
            self._buffers = [
                new.new_empty(*new.shape[:2], self._capacity, new.shape[3], dtype=dtype)
                for new in (keys, values)
            ]
        stop = start + keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values


@contextmanager
def decoding_attention(model: PreTrainedModel) -> Iterator[None]:
    """Makes grouped-query SDPA on a CPU read each key head once, and not once for each query head."""
    config = model.config
    key_heads = getattr(config, "num_key_value_heads", None)
    shares_keys = key_heads is not None and key_heads < config.num_attention_heads
    if not shares_keys or attention_implementation(config) != "sdpa" or model.device.type != "cpu":
        # On a GPU, cuDNN's attention would be planned anew for every length.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(backends) if model.device.type == "cuda" else nullcontext():
            yield
        return
    model.set_attn_implementation(_ATTENTION)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Presents the heads that share a key as several queries of one head: four times as fast in bf16."""
    sequences, heads, tokens, width = query.shape
    extras = (attention_mask, options.get("position_bias"), options.get("softcap"))
    if tokens > 1 or any(extra is not None for extra in extras):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query = query.reshape(sequences, key.shape[1], -1, width)
    output = scaled_dot_product_attention(query, key, value, scale=options.get("scaling"))
    return output.reshape(sequences, 1, heads, -1), None


AttentionInterface.register(_ATTENTION, _attend)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
