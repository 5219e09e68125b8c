"""One step of decoding, for `torch.export` to trace: transformers' own model, on packed weights."""

from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers import DynamicCache

from hf_qat.kernels.traceable import FloatWeight, Int4Weight, LayoutGuard, with_exact_largest
from hf_qat.layers.base import STOCK_TYPES
from hf_qat.layers.decoding import cache_keyword
from hf_qat.layers.packed import make_packed
from hf_qat.serialization.reader import SavedModel, float_values
from hf_qat.targets.decoders import head_size, logit_cap


class Step(nn.Module):
    """Takes new tokens and the KV cache of the earlier ones. Gives the next token's logits, and new rows.

    The cache is `[tokens, blocks, keys and values, heads, head size]`. With tokens first, the used part of a
    caller's buffer is contiguous.
    """

    def __init__(self, saved: SavedModel, operands: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        config = self.config = saved.skeleton.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self.cache_row = (config.num_hidden_layers, 2, heads, head_size(config))
        with init_empty_weights():  # which leaves buffers, such as RoPE's frequencies, their values
            model = type(saved.skeleton)(config).eval()
        # Transformers' default attention leaves out Gemma 2's cap on the scores.
        model.set_attn_implementation("eager" if getattr(config, "attn_logit_softcapping", None) else "sdpa")
        weights: dict[str, Any] = {}
        for entry in saved.entries:
            module, leaf = model.get_submodule(entry.module), entry.name.rpartition(".")[2]
            if entry.scheme is not None:
                weights[entry.module] = Int4Weight(saved.quantized(entry.module), operands)
                continue
            values = torch.cat([float_values(piece) for piece in saved.pieces(entry)])
            if leaf == "weight" and isinstance(module, STOCK_TYPES):
                weights[entry.module] = FloatWeight(values, operands)
            else:
                setattr(module, leaf, nn.Parameter(values.float(), requires_grad=False))
        for name, weight in weights.items():
            del model.get_submodule(name).weight
            make_packed(model.get_submodule(name), weight)
        self.body, self.guard = model.base_model, LayoutGuard()
        self.cache_name = cache_keyword(self.body)
        self.head = weights.get("lm_head")

    def forward(self, ids: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        self.guard()
        cache = DynamicCache()  # without a config it keeps every token, and the masks apply sliding windows
        for index, (keys, values) in enumerate(past.permute(1, 2, 3, 0, 4).unsqueeze(2)):
            cache.update(keys, values, index)
        hidden = self.body(input_ids=ids[None], use_cache=True, **{self.cache_name: cache}).last_hidden_state[
            0, -1
        ]
        head = self.body.get_input_embeddings().packed if self.head is None else self.head
        logits = with_exact_largest(head.matmul(hidden), hidden, head)
        if cap := logit_cap(self.config):
            logits = (logits / cap).tanh() * cap
        rows = [
            each[0, :, past.shape[0] :].transpose(0, 1)
            for layer in cache.layers
            for each in (layer.keys, layer.values)
        ]
        return logits, torch.stack(rows, 1).unflatten(1, (-1, 2))

    @torch.no_grad()
    def traced(self) -> ExportedProgram:
        example = torch.zeros(3, dtype=torch.long), torch.zeros(5, *self.cache_row)
        return torch.export.export(self, example, dynamic_shapes=[{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}])
