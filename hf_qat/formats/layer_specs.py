"""What the reader and the writer need to know of the tensors that stand for a quantized layer."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from hf_qat.formats.manifest import Manifest
from hf_qat.formats.tensors import placeholders
from hf_qat.grid.packing import packed_width
from hf_qat.grid.scheme import Scheme

BAND_ROWS = 32
"""A band of a layer starts at a multiple of this many rows, since their zero points are packed together."""
LAYER_MARKS = ("weight_scale", "grid_bits")
"""Each quantized layer in a file has one of these leaves, and no float module has."""
CODES_LEAVES = ("weight", "weight_packed")
SCALE_LEAF = "weight_scale"
TIED_LEAF = "grid_bits"
"""All that a checkpoint holds of a tied layer. By it, resuming tells a checkpoint from other weights."""
_SCALES = ("weight_scale", "input_scale", "base_scale", "scale_log_gain", "input_range")


def expected_tensors(
    weight_shape: torch.Size,
    rows: int,
    width: int,
    scheme: Scheme,
    manifest: Manifest,
    is_tied: bool,
    found: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Meta tensors with the leaves and shapes that a layer must have in its file, where it has `found`."""
    tensors = placeholders(rows, width, scheme, manifest.layout)
    if is_tied:
        return {leaf: tensor for leaf, tensor in tensors.items() if leaf == TIED_LEAF}
    if manifest.layout != "checkpoint":
        return tensors
    # A latent weight has an extra dimension, but not in the first checkpoints.
    is_wrapped = "weight" in found and found["weight"].ndim > len(weight_shape)
    shapes = {"weight": (*weight_shape, 1) if is_wrapped else tuple(weight_shape)}
    if manifest.settings.get("train_mode") == "lora":
        rank = manifest.settings["lora_rank"]
        shapes |= {"lora_a": (rank, width), "lora_b": (rows, rank)}
    return {leaf: torch.empty(shape, device="meta") for leaf, shape in shapes.items()} | tensors


def read_band(
    read: Callable[[str, slice | None], Tensor], leaves: Iterable[str], rows: slice, scheme: Scheme
) -> dict[str, Tensor]:
    """The tensors that stand for some rows of a layer. `read` gives rows of one leaf, or all for None."""
    tensors = {}
    for leaf in leaves:
        if leaf == "weight_shape":
            tensors[leaf] = torch.tensor([rows.stop - rows.start, int(read(leaf, None)[1])])
        elif leaf == "weight_zero_point":
            tensors[leaf] = read(
                leaf, slice(*(packed_width(row, scheme.bits) for row in (rows.start, rows.stop)))
            )
        else:
            is_shared = leaf in (TIED_LEAF, "lora_a") or leaf.startswith("input_")
            tensors[leaf] = read(leaf, None if is_shared else rows)
    return tensors


def damaged_leaf(tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> tuple[str, str] | None:
    """The first of a layer's tensors whose values cannot be right, and what it holds."""
    for leaf, tensor in tensors.items():
        if leaf in _SCALES and not tensor.isfinite().all():
            return leaf, "NaN or infinity"
        if leaf == "weight_shape" and tuple(tensor.tolist()) != shape:
            return leaf, "the wrong shape"
    return None
