"""The tensors that stand for one quantized layer in a file, by their names within the layer ("leaves")."""

from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from hf_qat.grids.activations import FP4, static_scale
from hf_qat.grids.fp4 import e2m1_bits
from hf_qat.grids.grid import PER_TENSOR, GridParams
from hf_qat.grids.latent import BASES, GAINS, LatentState
from hf_qat.grids.observers import BINS
from hf_qat.grids.packing import pack, packed_width, unpack
from hf_qat.grids.quantize import quantize
from hf_qat.grids.scheme import FP4_GRIDS, QuantizedWeight, Scheme
from hf_qat.serialization.manifest import FileFormat, Manifest

SCALE_LEAF = "weight_scale"
TIED_LEAF = "grid_bits"
"""All that a checkpoint holds of a layer that uses another's weight."""
LAYER_MARKS = (SCALE_LEAF, TIED_LEAF)
"""Every quantized layer has one of these, and no float layer does."""
CODES_LEAVES = ("weight", "weight_packed")
BAND_ROWS = 32
"""A band of rows starts at a multiple of this, since zero points are packed down the rows."""
_GLOBAL_SCALE, _INPUT_GLOBAL_SCALE = "weight_global_scale", "input_global_scale"
"""NVFP4's tensor scales, which compressed-tensors stores as divisors."""
Shapes = dict[str, tuple[int, ...]]


def pack_layer(weight: QuantizedWeight, layout: FileFormat) -> dict[str, Tensor]:
    """The tensors that a finished model's file holds for a layer, by leaf."""
    tensors = _pack_fp4(weight) if _is_fp4_packed(weight.scheme, layout) else _pack_codes(weight, layout)
    if weight.input_scale is not None and weight.scheme.activations == FP4:
        tensors[_INPUT_GLOBAL_SCALE] = 1 / weight.input_scale
    elif weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale.to(torch.float16)
    return {leaf: tensor.contiguous() for leaf, tensor in tensors.items()}


def _pack_fp4(weight: QuantizedWeight) -> dict[str, Tensor]:
    specs, (scale, _, sub_scale, *_) = weight.scheme.grid.specs, weight.params
    signs_and_sizes = e2m1_bits(weight.codes)
    codes = {"weight_packed": signs_and_sizes[:, ::2] | signs_and_sizes[:, 1::2] << 4}
    if sub_scale is None:
        return codes | {SCALE_LEAF: specs["scale"].encode(scale)}
    return codes | {SCALE_LEAF: specs["sub_scale"].encode(sub_scale), _GLOBAL_SCALE: 1 / scale[0]}


def _pack_codes(weight: QuantizedWeight, layout: FileFormat) -> dict[str, Tensor]:
    grid, params = weight.scheme.grid, weight.params.by_name()
    if layout == "int-quantized":
        tensors = {"weight": weight.codes}
    else:
        tensors = {_codes_leaf(layout): pack(weight.codes, grid.bits)}
        tensors["weight_shape"] = torch.tensor(weight.codes.shape)
    for name, spec in grid.specs.items():
        stored = spec.encode(params[name][0] if spec.block == PER_TENSOR else params[name])
        tensors[f"weight_{name}"] = pack(stored.T, grid.bits).T if name == "zero_point" else stored
    return tensors


def unpack_layer(tensors: Mapping[str, Tensor], scheme: Scheme, layout: FileFormat) -> QuantizedWeight:
    """A layer's weight from its stored tensors. A checkpoint's latent "weight" must be `[out, in]`."""
    if layout == "checkpoint":
        state, grid = LatentState.of(tensors), scheme.grid
        codes = quantize(state.latent(grid), grid.rounding_scales(state.frozen))
        input_range = tensors.get("input_range")
        input_scale = None if input_range is None else static_scale(input_range, scheme.activations)
        return QuantizedWeight(codes, state.learned(grid), scheme, input_scale)
    stored = PackedRows(tensors, scheme, layout)
    return QuantizedWeight(stored.code_rows(slice(None)), stored.params, scheme, stored.input_scale)


class PackedRows:
    """A finished layer whose codes are unpacked only as they are asked for."""

    width: int

    def __init__(self, tensors: Mapping[str, Tensor], scheme: Scheme, layout: FileFormat) -> None:
        self.scheme, self._packed = scheme, tensors[_codes_leaf(layout)]
        self.input_scale = tensors["input_scale"].float() if "input_scale" in tensors else None
        if _INPUT_GLOBAL_SCALE in tensors:
            self.input_scale = 1 / tensors[_INPUT_GLOBAL_SCALE].float()
        rows, columns = self._packed.shape
        if _is_fp4_packed(scheme, layout):
            self.width = 2 * columns
        else:
            self.width = columns if layout == "int-quantized" else int(tensors["weight_shape"][1])
        if _GLOBAL_SCALE in tensors:
            scale = (1 / tensors[_GLOBAL_SCALE].float()).repeat(rows, 1)
            self.params = GridParams(scale, sub_scale=tensors[SCALE_LEAF].float())
            return
        params = {}
        for name, spec in scheme.grid.specs.items():
            stored = tensors[f"weight_{name}"]
            stored = unpack(stored.T, scheme.grid.bits, rows).T if name == "zero_point" else stored
            params[name] = spec.decode(stored.repeat(rows, 1) if spec.block == PER_TENSOR else stored)
        self.params = GridParams(**params)

    def code_rows(self, rows: slice) -> Tensor:
        packed = self._packed[rows]
        if packed.dtype == torch.uint8:  # FP4: a sign bit and the index of a size, even columns lowest
            nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(torch.int8)
            return nibbles.where(nibbles < 8, 8 - nibbles)
        return packed if packed.dtype == torch.int8 else unpack(packed, self.scheme.grid.bits, self.width)


def expected_shapes(
    module_shape: Sequence[int],
    matrix_shape: Sequence[int],
    scheme: Scheme,
    manifest: Manifest,
    found: Mapping[str, Tensor],
) -> Shapes:
    """The leaves, with their shapes, that a file must have for a layer that is not tied. It has `found`.

    The layer's weight has `module_shape` in its module, and `matrix_shape` as `[out, in]`.
    """
    rows, width = matrix_shape
    if manifest.layout != "checkpoint":
        return _finished_shapes(rows, width, scheme, manifest.layout)
    # A latent weight has an extra dimension, except in checkpoints of format version 1.
    is_wrapped = "weight" in found and found["weight"].ndim > len(module_shape)
    shapes: Shapes = {"weight": (*module_shape, 1) if is_wrapped else tuple(module_shape), TIED_LEAF: ()}
    for name, spec in scheme.grid.specs.items():
        for leaf in [BASES[name], GAINS[name]] if spec.is_learned else [BASES[name]]:
            shapes[leaf] = rows, spec.blocks(width)
    if manifest.settings.get("train_mode") == "lora":
        rank = manifest.settings["lora_rank"]
        shapes |= {"lora_a": (rank, width), "lora_b": (rows, rank)}
    if scheme.has_input_scale:
        shapes |= {"input_range": (1,), "input_histogram": (BINS,)}
    return shapes


def stored_rows(leaf: str, ndim: int, rows: slice | None, bits: int) -> slice | None:
    """The rows of a leaf that stand for these `rows` of its layer. None is the whole tensor."""
    if rows is None or ndim < 2 or leaf == "lora_a":
        return None
    if leaf == "weight_zero_point":
        return slice(packed_width(rows.start, bits), packed_width(rows.stop, bits))
    return rows


def damage_in(leaf: str, tensor: Tensor, matrix_shape: Sequence[int]) -> str | None:
    """What a leaf holds that cannot belong to a layer of this `[out, in]` shape. None if it is sound."""
    if leaf == "weight_shape" and tensor.tolist() != list(matrix_shape):
        return "the wrong shape"
    if leaf in (_GLOBAL_SCALE, _INPUT_GLOBAL_SCALE) and not tensor.all():
        return "a zero"
    if leaf == SCALE_LEAF and tensor.dtype == torch.uint8:  # MXFP4's powers of two
        tensor = tensor.view(torch.float8_e8m0fnu)
    is_scale = tensor.is_floating_point() and leaf not in ("weight", "lora_a", "lora_b")
    return "NaN or infinity" if is_scale and not tensor.float().isfinite().all() else None


@cache
def _finished_shapes(rows: int, width: int, scheme: Scheme, layout: FileFormat) -> Shapes:
    """The shapes that `pack_layer` writes, found by packing a layer on the meta device."""
    with torch.device("meta"):
        params = {name: torch.empty(rows, spec.blocks(width)) for name, spec in scheme.grid.specs.items()}
        input_scale = torch.empty(1) if scheme.has_input_scale else None
        codes = torch.empty(rows, width, dtype=torch.int8)
    weight = QuantizedWeight(codes, GridParams(**params), scheme, input_scale)
    return {leaf: tuple(tensor.shape) for leaf, tensor in pack_layer(weight, layout).items()}


def _is_fp4_packed(scheme: Scheme, layout: FileFormat) -> bool:
    """Whether the layer takes compressed-tensors' bytes for FP4, and not a stream of codes."""
    return layout == "compressed-tensors" and scheme.grid.name in FP4_GRIDS


def _codes_leaf(layout: FileFormat) -> str:
    """Under the name `weight` the codes make a loader that lacks our method fail, on their shape."""
    return "weight_packed" if layout == "compressed-tensors" else "weight"
