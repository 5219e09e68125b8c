"""Adds nodes to an ONNX graph whose weights lie in a safetensors file. It needs the `onnx` package."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.onnx.tensors import CODES, SCALES, ZEROS
from hf_qat.targets.tensor_file import byte_ranges

_CONTRIBUTED = (
    "MatMulNBits",
    "GatherBlockQuantized",
    "GroupQueryAttention",
    "SkipSimplifiedLayerNormalization",
)
_LEAVES = ("weight", "bias", CODES, SCALES, ZEROS)
_OPSETS, _IR_VERSION = {"": 22, "com.microsoft": 1}, 10
_DTYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.uint8: TensorProto.UINT8,
}
_INT8_INPUTS = 4
"""The `accuracy_level` of the makers' own files for CPUs: inputs are rounded to 8 bits, block by block."""


class Graph:
    """Values go by name. Casts and other nodes that read only constants are folded when a model loads."""

    def __init__(self, weights: Path) -> None:
        self._file, self._specs, self._ranges = (
            weights.name,
            WeightFiles([weights]).specs,
            byte_ranges(weights),
        )
        self._nodes: list[Any] = []
        self._initializers: list[TensorProto] = []
        self._stored: dict[str, str] = {}

    def has(self, key: str) -> bool:
        return key in self._specs

    def node(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds a node, and returns its first output."""
        name, domain = f"{kind}_{len(self._nodes)}", "com.microsoft" if kind in _CONTRIBUTED else ""
        self._nodes.append(
            helper.make_node(kind, inputs, outputs or [name], name, domain=domain, **attributes)
        )
        return self._nodes[-1].output[0]

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant_{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def stored(self, key: str) -> str:
        """A tensor of the weight file. A float one comes in fp32."""
        if key not in self._stored:
            spec, (start, stop) = self._specs[key], self._ranges[key]
            tensor = TensorProto(name=key, dims=spec.shape, data_type=_DTYPES[spec.dtype])
            tensor.data_location = TensorProto.EXTERNAL
            for field, value in ("location", self._file), ("offset", start), ("length", stop - start):
                tensor.external_data.add(key=field, value=str(value))
            self._initializers.append(tensor)
            is_narrow = spec.itemsize == 2
            self._stored[key] = self.node("Cast", key, to=TensorProto.FLOAT) if is_narrow else key
        return self._stored[key]

    def can_join(self, modules: Sequence[str]) -> bool:
        """Whether these layers have tensors of the same kinds, so that one product can serve them all."""
        kinds = [
            {leaf: self._specs[key].shape[1:] for leaf in _LEAVES if self.has(key := f"{module}.{leaf}")}
            for module in modules
        ]
        return all(each == kinds[0] for each in kinds)

    def linear(self, modules: Sequence[str], inputs: str, width: int) -> str:
        """The outputs of one layer, or side by side those of several that it `can_join`."""
        if self.has(f"{modules[0]}.weight"):
            outputs = self.node("MatMul", inputs, self.node("Transpose", self._joined(modules, "weight")))
        else:
            operands, shape = self._operands(modules, width)
            rows = sum(len(self._specs[f"{module}.{CODES}"]) for module in modules)
            outputs = self.node(
                "MatMulNBits", inputs, *operands, K=width, N=rows, accuracy_level=_INT8_INPUTS, **shape
            )
        return (
            self.node("Add", outputs, self._joined(modules, "bias"))
            if self.has(f"{modules[0]}.bias")
            else outputs
        )

    def embedding(self, module: str, ids: str, width: int) -> str:
        if self.has(f"{module}.weight"):
            return self.node("Gather", self.stored(f"{module}.weight"), ids)
        (codes, *params), shape = self._operands([module], width)
        rows = self.node("Reshape", codes, self.constant([0, -1], np.int64))
        return self.node("GatherBlockQuantized", rows, ids, *params, gather_axis=0, quantize_axis=1, **shape)

    def model(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> ModelProto:
        graph = helper.make_graph(self._nodes, "decoder", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="hf_qat")

    def _joined(self, modules: Sequence[str], leaf: str) -> str:
        parts = [self.stored(f"{module}.{leaf}") for module in modules]
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)

    def _operands(self, modules: Sequence[str], width: int) -> tuple[list[str], dict[str, Any]]:
        leaves = [leaf for leaf in (CODES, SCALES, ZEROS) if self.has(f"{modules[0]}.{leaf}")]
        _, blocks, size = self._specs[f"{modules[0]}.{CODES}"].shape
        shape = {"bits": 8 * size * blocks // width, "block_size": width // blocks}
        return [self._joined(modules, leaf) for leaf in leaves], shape
