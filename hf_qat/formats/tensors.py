"""The tensors that stand for one quantized layer in a file."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_qat.formats.manifest import Layout
from hf_qat.grid.packing import pack, packed_width, unpack
from hf_qat.grid.quantize import QuantizedWeight, learned_scale, quantize
from hf_qat.grid.scheme import Scheme


def pack_layer(weight: QuantizedWeight, layout: Layout) -> dict[str, Tensor]:
    bits = weight.scheme.bits
    tensors = {
        _codes_name(layout): pack(weight.codes, bits),
        # As exact as bf16 for our scales, and its product with a symmetric 4-bit code is exact too.
        "weight_scale": weight.scale.to(torch.float16).contiguous(),
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if weight.zero is not None:
        tensors["weight_zero_point"] = pack(weight.zero.T, bits).T.contiguous()
    return tensors


def unpack_layer(tensors: Mapping[str, Tensor], scheme: Scheme, layout: Layout) -> QuantizedWeight:
    """For a checkpoint, `tensors["weight"]` is the latent weight as `[out, in]`."""
    if layout == "checkpoint":
        zero = tensors.get("zero_point")
        codes = quantize(tensors["weight"], tensors["base_scale"], zero, scheme)
        scale = learned_scale(tensors["base_scale"], tensors["scale_log_gain"])
        return QuantizedWeight(codes, scale, zero, scheme)
    rows, width = tensors["weight_shape"].tolist()
    codes = unpack(tensors[_codes_name(layout)], scheme.bits, width)
    zero = None if scheme.symmetric else unpack(tensors["weight_zero_point"].T, scheme.bits, rows).T
    return QuantizedWeight(codes, tensors["weight_scale"].float(), zero, scheme)


def placeholders(rows: int, width: int, scheme: Scheme, layout: Layout) -> dict[str, Tensor]:
    """Empty tensors with the names, shapes and dtypes in the file, but for a checkpoint's latent weight."""
    groups = scheme.groups(width)
    specs: dict[str, tuple[tuple[int, ...], torch.dtype]]
    if layout == "checkpoint":
        names = ["scale_log_gain", "base_scale"] + ([] if scheme.symmetric else ["zero_point"])
        specs = {**dict.fromkeys(names, ((rows, groups), torch.float32)), "grid_bits": ((), torch.int64)}
    else:
        specs = {
            _codes_name(layout): ((rows, packed_width(width, scheme.bits)), torch.int32),
            "weight_scale": ((rows, groups), torch.float16),
            "weight_shape": ((2,), torch.int64),
        }
        if not scheme.symmetric:
            specs["weight_zero_point"] = ((packed_width(rows, scheme.bits), groups), torch.int32)
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in specs.items()}


def _codes_name(layout: Layout) -> str:
    """Under the name `weight` the codes make a loader that lacks our method fail, on their shape."""
    return "weight_packed" if layout == "compressed-tensors" else "weight"
