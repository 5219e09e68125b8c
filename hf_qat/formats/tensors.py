"""The tensors that stand for one quantized layer in a file."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_qat.formats.manifest import Layout
from hf_qat.grid.activations import HALF_RANGE
from hf_qat.grid.latent import latent_weight
from hf_qat.grid.observers import BINS
from hf_qat.grid.packing import pack, packed_width, unpack
from hf_qat.grid.quantize import QuantizedWeight, learned_scale, quantize, round_scale
from hf_qat.grid.scheme import STATIC, Scheme


def pack_layer(weight: QuantizedWeight, layout: Layout) -> dict[str, Tensor]:
    bits = weight.scheme.bits
    tensors = {
        _codes_name(layout): weight.codes.contiguous()
        if layout == "int-quantized"
        else pack(weight.codes, bits),
        # As exact as bf16 for our scales, and its product with a symmetric 4-bit code is exact too.
        "weight_scale": weight.scale.to(torch.float16).contiguous(),
    }
    if layout != "int-quantized":
        tensors["weight_shape"] = torch.tensor(weight.codes.shape)
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale.to(torch.float16)
    if weight.zero is not None:
        tensors["weight_zero_point"] = pack(weight.zero.T, bits).T.contiguous()
    return tensors


def unpack_layer(tensors: Mapping[str, Tensor], scheme: Scheme, layout: Layout) -> QuantizedWeight:
    """For a checkpoint, `tensors["weight"]` is the latent weight or frozen base as `[out, in]`."""
    if layout == "checkpoint":
        zero = tensors.get("zero_point")
        codes = quantize(stored_latent(tensors, scheme), tensors["base_scale"], zero, scheme)
        scale = learned_scale(tensors["base_scale"], tensors["scale_log_gain"])
        input_scale = round_scale(tensors["input_range"] / HALF_RANGE) if "input_range" in tensors else None
        return QuantizedWeight(codes, scale, zero, scheme, input_scale)
    stored = PackedRows(tensors, scheme, layout)
    return QuantizedWeight(
        stored.code_rows(slice(None)), stored.scale, stored.zero, scheme, stored.input_scale
    )


class PackedRows:
    """A finished layer whose codes are unpacked only as they are asked for."""

    width: int

    def __init__(self, tensors: Mapping[str, Tensor], scheme: Scheme, layout: Layout) -> None:
        self._packed = tensors[_codes_name(layout)]
        rows, self.width = (
            self._packed.shape if layout == "int-quantized" else tensors["weight_shape"].tolist()
        )
        self.input_scale = tensors["input_scale"].float() if "input_scale" in tensors else None
        self.scheme, self.scale = scheme, tensors["weight_scale"].float()
        self.zero = None if scheme.symmetric else unpack(tensors["weight_zero_point"].T, scheme.bits, rows).T

    def code_rows(self, rows: slice) -> Tensor:
        packed = self._packed[rows]
        return packed if packed.dtype == torch.int8 else unpack(packed, self.scheme.bits, self.width)


def stored_latent(tensors: Mapping[str, Tensor], scheme: Scheme) -> Tensor:
    zero, lora_a, lora_b = map(tensors.get, ("zero_point", "lora_a", "lora_b"))
    return latent_weight(tensors["weight"], tensors["base_scale"], zero, scheme, lora_a, lora_b)


def placeholders(rows: int, width: int, scheme: Scheme, layout: Layout) -> dict[str, Tensor]:
    """Empty tensors with the names, shapes and dtypes in the file, but for those that train_mode decides."""
    groups = scheme.groups(width)
    specs: dict[str, tuple[tuple[int, ...], torch.dtype]]
    if layout == "checkpoint":
        names = ["scale_log_gain", "base_scale"] + ([] if scheme.symmetric else ["zero_point"])
        specs = {**dict.fromkeys(names, ((rows, groups), torch.float32)), "grid_bits": ((), torch.int64)}
        if scheme.activations == STATIC:
            specs |= {"input_range": ((1,), torch.float32), "input_histogram": ((BINS,), torch.float32)}
    elif layout == "int-quantized":
        specs = {"weight": ((rows, width), torch.int8), "weight_scale": ((rows, groups), torch.float16)}
    else:
        specs = {
            _codes_name(layout): ((rows, packed_width(width, scheme.bits)), torch.int32),
            "weight_scale": ((rows, groups), torch.float16),
            "weight_shape": ((2,), torch.int64),
        }
        if not scheme.symmetric:
            specs["weight_zero_point"] = ((packed_width(rows, scheme.bits), groups), torch.int32)
    if scheme.activations == STATIC and layout != "checkpoint":
        specs["input_scale"] = ((1,), torch.float16)
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in specs.items()}


def _codes_name(layout: Layout) -> str:
    """Under the name `weight` the codes make a loader that lacks our method fail, on their shape."""
    return "weight_packed" if layout == "compressed-tensors" else "weight"
