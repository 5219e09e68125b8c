"""Quantizes with mlx-lm's own methods, to 4 bits in groups of 64, embeddings included."""

import copy
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map
from mlx_lm.quant.dwq import dwq_quantize
from mlx_lm.quant.gptq import gptq_quantize

_GRID = {"group_size": 64, "bits": 4}
_DWQ_RATES = (1.5e-5, 4e-5)
"""Far above its default, which is meant for two million tokens. At 1e-4 it gains less again."""


def round_to_nearest(model: str, folder: Path, rows: Any, held_out: Any) -> dict[str, Any]:
    mlx_lm.convert(model, str(folder), quantize=True)
    return {}


def gptq(model: str, folder: Path, rows: Any, held_out: Any) -> dict[str, Any]:
    quantized = _in_fp32(model)
    gptq_quantize(quantized, mx.array(rows), 4, 64, fallback_bits=4, fallback_group_size=64, batch_size=2)
    _save(quantized, folder)
    return {}


def dwq(model: str, folder: Path, rows: Any, held_out: Any) -> dict[str, Any]:
    """From rounding to nearest, at the rate that leaves the least KL on the held-out rows."""
    teacher, start, tried = _in_fp32(model), _in_fp32(str(folder.with_name("round-to-nearest"))), []
    data, valid = ([(row, 0) for row in each.tolist()] for each in (rows, held_out[:1]))
    targets: dict[tuple[str, int], mx.array] = {}

    def target_of(batch: mx.array, index: int, split: str) -> mx.array:
        """The batches come in the same order at every rate."""
        if (split, index) not in targets:
            targets[split, index] = teacher(batch).astype(mx.float16)
        return targets[split, index].astype(mx.float32)

    for rate in _DWQ_RATES:
        student = copy.deepcopy(start)
        student.update_modules(tree_map(_expanding, student.leaf_modules(), is_leaf=nn.Module.is_module))
        student.freeze()
        optimizer = optimizers.Adam(rate, bias_correction=True)
        dwq_quantize(student, target_of, optimizer, data, valid, 1, rows.shape[1], 0, dtype=mx.float32)
        logits = [nn.log_softmax(each(mx.array(held_out))) for each in (student, teacher)]
        tried.append((nn.losses.kl_div_loss(*logits, reduction="mean").item(), rate, student))
    _, rate, student = min(tried, key=lambda each: each[0])
    _save(student, folder)
    return {"rate": rate, "held-out KL by rate": {str(each[1]): each[0] for each in tried}}


class _Expanding(nn.Module):
    """A quantized layer's arithmetic, by a float product: on a CPU, MLX's own is some fifty times slower."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.scales, self.biases = layer.weight, layer.scales, layer.biases
        self.bits, self.group_size, self.mode = layer.bits, layer.group_size, layer.mode
        codes = mx.dequantize(self.weight, mx.ones_like(self.scales), mx.zeros_like(self.biases), **_GRID)
        self._codes = codes.reshape(*self.scales.shape, -1)

    def __call__(self, inputs: mx.array) -> mx.array:
        if inputs.ndim == 3:
            return self.as_linear(inputs)
        return (
            self._codes[inputs] * self.scales[inputs][..., None] + self.biases[inputs][..., None]
        ).flatten(-2)

    def as_linear(self, inputs: mx.array) -> mx.array:
        return inputs @ (self._codes * self.scales[..., None] + self.biases[..., None]).flatten(-2).T


def _expanding(module: Any) -> Any:
    return _Expanding(module) if "scales" in module else module


def _in_fp32(name: str) -> Any:
    model = mlx_lm.load(name)[0]
    model.set_dtype(mx.float32)
    return model


def _save(model: Any, folder: Path) -> None:
    """In the folder of the model that was rounded to nearest, which has the same shapes and config."""
    shutil.copytree(folder.with_name("round-to-nearest"), folder)
    model.set_dtype(mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
