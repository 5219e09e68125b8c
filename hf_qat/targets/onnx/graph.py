"""A decoder as an ONNX graph, with the inputs, outputs and fused operators that onnxruntime-genai expects.

The makers' builder would not be exact: it rounds the factor on Gemma's embeddings to two decimals, and the
GPTQ folder that we could hand it has one scheme and no packed embedding.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_tensor_value_info
from transformers import PreTrainedModel

from hf_qat.targets.decoders import head_size, logit_cap, ropes_of, windows_of
from hf_qat.targets.onnx.genai import CACHE_INPUTS, CACHE_OUTPUTS, GRAPH_NAME, context_length
from hf_qat.targets.onnx.nodes import Graph


def write_graph(model: PreTrainedModel, weights: Path) -> None:
    """Writes the graph of a skeleton beside its `weights`."""
    config, graph = model.config, Graph(weights)
    _Decoder(model, graph).build()

    def caches(patterns: dict[str, str], length: str) -> list[Any]:
        shape = ["batch_size", config.num_key_value_heads, length, head_size(config)]
        names = [each % index for index in range(config.num_hidden_layers) for each in patterns.values()]
        return [make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    inputs = [
        make_tensor_value_info("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
        make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
        *caches(CACHE_INPUTS, "past_sequence_length"),
    ]
    outputs = [
        make_tensor_value_info(
            "logits", TensorProto.FLOAT, ["batch_size", "sequence_length", config.vocab_size]
        ),
        *caches(CACHE_OUTPUTS, "total_sequence_length"),
    ]
    onnx.save(graph.model(inputs, outputs), weights.with_name(GRAPH_NAME))


class _Decoder:
    """Llama, and what its relatives add. Which of those a block has shows in the names of its tensors."""

    def __init__(self, model: PreTrainedModel, graph: Graph) -> None:
        self.model, self.config, self.graph = model, model.config, graph
        self.is_gemma = self.config.model_type.startswith("gemma")
        self.lengths = self._lengths()
        self.tables = {kind: self._rope_tables(kind) for kind in ropes_of(self.config)}

    def build(self) -> None:
        graph, config, embedding = self.graph, self.config, "model.embed_tokens"
        stream, update = graph.embedding(embedding, "input_ids", config.hidden_size), None
        if self.is_gemma:
            stream = graph.node("Mul", stream, graph.constant(config.hidden_size**0.5))
        for index, window in enumerate(windows_of(config)):
            block = f"model.layers.{index}"
            hidden, stream = self._add_and_norm(f"{block}.input_layernorm", stream, update)
            update, before_mlp = self._attention(index, hidden, window), f"{block}.post_attention_layernorm"
            if is_sandwiched := graph.has(f"{block}.pre_feedforward_layernorm.weight"):
                update, before_mlp = self._norm(before_mlp, update), f"{block}.pre_feedforward_layernorm"
            hidden, stream = self._add_and_norm(before_mlp, stream, update)
            update = self._mlp(f"{block}.mlp", hidden)
            if is_sandwiched:
                update = self._norm(f"{block}.post_feedforward_layernorm", update)
        hidden, _ = self._add_and_norm("model.norm", stream, update)
        logits = self._linear(embedding if self.model.all_tied_weights_keys else "lm_head", hidden)
        if cap := logit_cap(config):
            squashed = graph.node("Tanh", graph.node("Div", logits, graph.constant(cap)))
            logits = graph.node("Mul", squashed, graph.constant(cap))
        graph.node("Identity", logits, outputs=["logits"])

    def _attention(self, index: int, hidden: str, window: int | None) -> str:
        graph, config, name = self.graph, self.config, f"model.layers.{index}.self_attn"
        own, size = self.model.get_submodule(name), head_size(config)
        layers = [f"{name}.{part}_proj" for part in (["qkv"] if config.model_type == "phi3" else "qkv")]
        if graph.can_join(layers) and not graph.has(f"{name}.q_norm.weight"):
            parts = [graph.linear(layers, hidden, config.hidden_size), "", ""]
        else:
            parts = [self._linear(layer, hidden) for layer in layers]
        for place, norm in enumerate((f"{name}.q_norm", f"{name}.k_norm")):
            if graph.has(f"{norm}.weight"):
                by_head = graph.node("Reshape", parts[place], graph.constant([0, 0, -1, size], np.int64))
                parts[place] = graph.node(
                    "Reshape", self._norm(norm, by_head), graph.constant([0, 0, -1], np.int64)
                )
        cap = own.attn_logit_softcapping if config.model_type == "gemma2" else None
        attended = graph.node(
            "GroupQueryAttention",
            *parts,
            *(each % index for each in CACHE_INPUTS.values()),
            *self.lengths,
            *self.tables.get(None) or self.tables[config.layer_types[index]],
            outputs=[name, *(each % index for each in CACHE_OUTPUTS.values())],
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            scale=float(own.scaling),
            local_window_size=window or -1,
            softcap=float(cap or 0),
            do_rotary=1,
        )
        return self._linear(f"{name}.o_proj", attended)

    def _mlp(self, name: str, hidden: str) -> str:
        graph, gate, up = self.graph, f"{name}.gate", f"{name}.up"
        if self.config.model_type == "phi3":
            both = self._linear(f"{name}.gate_up_proj", hidden)
            graph.node("Split", both, outputs=[gate, up], axis=-1, num_outputs=2)
        else:
            gate, up = self._linear(f"{gate}_proj", hidden), self._linear(f"{up}_proj", hidden)
        if self.is_gemma:
            gate = graph.node("Gelu", gate, approximate="tanh")
        else:
            gate = graph.node("Mul", gate, graph.node("Sigmoid", gate))
        return self._linear(f"{name}.down_proj", graph.node("Mul", gate, up))

    def _linear(self, name: str, inputs: str) -> str:
        return self.graph.linear([name], inputs, self.model.get_submodule(name).weight.shape[1])

    def _norm(self, name: str, inputs: str) -> str:
        kind, epsilon = "SimplifiedLayerNormalization", float(self.config.rms_norm_eps)
        return self.graph.node(kind, inputs, self._norm_weight(name), epsilon=epsilon, axis=-1, stash_type=1)

    def _add_and_norm(self, name: str, stream: str, update: str | None) -> tuple[str, str]:
        """The norm's output, and the residual stream with the update added."""
        if update is None:
            return self._norm(name, stream), stream
        kind, outputs = "SkipSimplifiedLayerNormalization", [name, "", "", f"{name}.sum"]
        weight, epsilon = self._norm_weight(name), float(self.config.rms_norm_eps)
        return self.graph.node(kind, stream, update, weight, outputs=outputs, epsilon=epsilon), outputs[-1]

    def _norm_weight(self, name: str) -> str:
        weight = self.graph.stored(f"{name}.weight")
        return self.graph.node("Add", weight, self.graph.constant(1)) if self.is_gemma else weight

    def _lengths(self) -> tuple[str, str]:
        """The place of each sequence's last token, and the length of the longest."""
        graph, one = self.graph, self.graph.constant(1, np.int64)
        counts = graph.node("ReduceSum", "attention_mask", graph.constant([1], np.int64), keepdims=0)
        last, total = (
            graph.node("Sub", counts, one),
            graph.node("Gather", graph.node("Shape", "attention_mask"), one),
        )
        return graph.node("Cast", last, to=TensorProto.INT32), graph.node("Cast", total, to=TensorProto.INT32)

    def _rope_tables(self, layer_type: str | None) -> tuple[str, str]:
        """Cosines and sines, from transformers' frequencies. Stored, they could outweigh a small model."""
        graph, rope = self.graph, type(self.model.model.rotary_emb)(self.config)
        prefix = f"{layer_type}_" if layer_type else ""
        frequencies = graph.constant(getattr(rope, f"{prefix}inv_freq").numpy())
        factor = graph.constant(getattr(rope, f"{prefix}attention_scaling"))
        places = graph.node("Range", *map(graph.constant, (0, context_length(self.config), 1)))
        angles = graph.node(
            "Mul", graph.node("Unsqueeze", places, graph.constant([1], np.int64)), frequencies
        )
        cosines, sines = (graph.node("Mul", graph.node(kind, angles), factor) for kind in ("Cos", "Sin"))
        return cosines, sines
