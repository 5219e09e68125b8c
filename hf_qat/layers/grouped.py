"""One projection of all of a block's experts as a single grouped product, which a GPU needs to be busy."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm
from torch.utils.checkpoint import checkpoint

from hf_qat.integrations.private_names import has_forward_hooks
from hf_qat.kernels.compiling import run_kernel
from hf_qat.kernels.dequantize import TritonWeights, is_readable
from hf_qat.kernels.device import ambient_dtype, fastest_dtype
from hf_qat.kernels.packed_weight import PackedWeight
from hf_qat.layers.packed import PackedLayer
from hf_qat.layers.trainable import TrainableLayer, joined_weight

GROUPING_DEVICES = {"cuda"}
"""A CPU gains nothing from fewer calls."""
_ALIGNMENT = 8
_PACKED: WeakKeyDictionary[PackedWeight, TritonWeights] = WeakKeyDictionary()
"""By the first expert's weight. A copy of a model must not take its original's addresses along."""


def grouping_pays(inputs: Tensor) -> bool:
    return inputs.device.type in GROUPING_DEVICES and len(inputs) > 0


def can_group(projections: Sequence[Sequence[Any]], inputs: Tensor) -> bool:
    """Whether `grouped_product` can stand in for calling these layers, each list of which is a projection."""
    first = projections[0][0]
    if isinstance(first, PackedLayer):
        suits = not (inputs.requires_grad and torch.is_grad_enabled())
    else:
        is_fast = ambient_dtype(inputs.device, inputs.dtype) == fastest_dtype(inputs.device)
        suits = isinstance(first, TrainableLayer) and is_fast
    return suits and all(_are_alike(layers, type(first)) for layers in projections)


def grouped_product(layers: Sequence[Any], inputs: Tensor, experts: Tensor) -> Tensor:
    """Each of the `[tokens, in]` through its own layer. `experts` are the layers' indices, ascending."""
    if isinstance(layers[0], PackedLayer):
        outputs = run_kernel(inputs.device, {"cuda": _in_triton}, _one_by_one, layers, inputs, experts)
    else:
        inputs = inputs.to(ambient_dtype(inputs.device, inputs.dtype))

        def run(inputs: Tensor) -> Tensor:
            return _multiply(
                inputs, joined_weight(layers, inputs.dtype).unflatten(0, (len(layers), -1)), experts
            )

        # The quantized weights are made again for the backward pass, as a single layer's are.
        quantizes = torch.is_grad_enabled() and layers[0].stand_in is None
        outputs = (
            checkpoint(run, inputs, use_reentrant=False, preserve_rng_state=False)
            if quantizes
            else run(inputs)
        )
    if layers[0].bias is None:
        return outputs
    return outputs + torch.stack([layer.bias for layer in layers])[experts].to(outputs.dtype)


def _are_alike(layers: Sequence[Any], kind: type[nn.Module]) -> bool:
    first = layers[0]
    if not all(
        type(layer) is kind and (layer.scheme is first.scheme or layer.scheme == first.scheme)
        for layer in layers
    ):
        return False
    is_aligned = first.in_features % _ALIGNMENT == first.out_features % _ALIGNMENT == 0
    stand_ins = {vars(layer).get("stand_in") is None for layer in layers}
    is_plain = not (first.scheme.activations or any(map(has_forward_hooks, layers)))
    return (
        is_aligned and is_plain and len(stand_ins) == 1 and is_readable(first.scheme.grid, first.in_features)
    )


def _multiply(inputs: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    indices = torch.arange(len(weights), device=experts.device)
    ends = torch.searchsorted(experts, indices, right=True, out_int32=True)
    if weights.requires_grad:  # on some GPUs, the gradient of an expert without tokens is left unwritten
        is_used = ends.diff(prepend=ends.new_zeros(1)).gt(0).view(-1, 1, 1)
        weights.register_hook(lambda grad: grad.where(is_used, 0))
    outputs = grouped_mm(inputs, weights.mT, offs=ends)
    if outputs.requires_grad:  # the backward product takes no strided gradient
        outputs.register_hook(Tensor.contiguous)
    return outputs


def _one_by_one(layers: Sequence[PackedLayer], inputs: Tensor, experts: Tensor) -> Tensor:
    parts = inputs.split(experts.bincount(minlength=len(layers)).tolist())
    return torch.cat([layer.packed.matmul(part) for layer, part in zip(layers, parts, strict=True)])


def _in_triton(layers: Sequence[PackedLayer], inputs: Tensor, experts: Tensor) -> Tensor:
    first = layers[0].packed
    if first not in _PACKED or _PACKED[first].codes is not first.codes:  # they have been moved
        _PACKED[first] = TritonWeights(first.layout, first.rows, [each.packed.stored() for each in layers])
    if len(inputs) <= 2 * len(layers):
        return _PACKED[first].multiply(inputs, experts)
    return _multiply(inputs, _PACKED[first].expanded(inputs.dtype), experts)
