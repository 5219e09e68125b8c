"""MLX's quantized tensors: `weight` holds the codes, and `scales` and perhaps `biases` a number a group."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.grids.fp4 import MXFP4Grid, NVFP4Grid, e2m1_bits, e2m1_values
from hf_qat.grids.grid import Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.packing import pack, packed_width, unpack
from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.layers.base import as_stock
from hf_qat.layers.experts import find_experts, split_experts
from hf_qat.serialization.reader import Entry, SavedModel, float_values
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.base import kernel_group, require_same
from hf_qat.targets.mlx.families import is_stack, module_names
from hf_qat.targets.model_folder import TensorWriter
from hf_qat.targets.tensor_file import Spec

GROUP_SIZES = (32, 64, 128)
_AFFINE = "affine"
_SCALE_DTYPES = {MXFP4Grid.name: torch.float8_e8m0fnu, NVFP4Grid.name: torch.float8_e4m3fn}
_LARGEST_NVFP4 = 448 * 6
"""MLX's `global_scale` is the tensor's scale times this."""


def layer_settings(grid: Grid, width: int) -> dict[str, Any]:
    """A layer's entry under `quantization` in config.json."""
    if isinstance(grid, IntegerGrid):
        return {"group_size": kernel_group(grid, width, GROUP_SIZES), "bits": grid.bits, "mode": _AFFINE}
    has_global = {"global_scale": True} if isinstance(grid, NVFP4Grid) else {}
    return {"group_size": grid.group_size, "bits": grid.bits, "mode": grid.name, **has_global}


class ModuleWriter(TensorWriter):
    """Writes one parameter of an MLX module as `[out, in]`, from one entry or one for each expert."""

    def __init__(self, model: SavedModel, key: str, entries: Sequence[Entry]) -> None:
        super().__init__(model, entries[0], getattr(torch, model.manifest.dtype))
        self.key, self.module, self.entries = key, key.rpartition(".")[0], entries
        self.settings = (
            layer_settings(scheme.grid, self.entry.shape[1]) if (scheme := self.entry.scheme) else {}
        )

    def specs(self) -> dict[str, Spec]:
        if not self.settings:
            return {self.key: (self.dtype, self.entry.shape)}
        *rows, width = (len(self.entries), *self.entry.shape) if is_stack(self.key) else self.entry.shape
        groups = (*rows, width // self.settings["group_size"])
        specs = {"weight": (torch.uint32, (*rows, packed_width(width, self.settings["bits"])))}
        if self.settings["mode"] == _AFFINE:
            specs |= dict.fromkeys(("scales", "biases"), (self.dtype, groups))
        else:
            specs["scales"] = (torch.uint8, groups)
        if "global_scale" in self.settings:
            specs["global_scale"] = (torch.float32, (len(self.entries),))
        return {f"{self.module}.{leaf}": spec for leaf, spec in specs.items()}

    def pieces(self) -> Iterator[tuple[str, Tensor]]:
        for piece in (piece for entry in self.entries for piece in self.model.pieces(entry)):
            if isinstance(piece, QuantizedWeight):
                yield from ((f"{self.module}.{leaf}", each) for leaf, each in self._encoded(piece).items())
            else:
                yield self.key, piece.to(self.dtype)

    def verify(self, written: WeightFiles) -> None:
        for index, entry in enumerate(self.entries):
            for span, piece in zip(entry.spans(), self.model.pieces(entry), strict=True):
                rows = slice(index, index + 1) if is_stack(self.key) else span
                found = _decoded(written, self.key, self.settings, rows)
                require_same(entry.name, found.view(-1), float_values(piece).float().reshape(-1))

    def _encoded(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        mode, bits, params = self.settings["mode"], self.settings["bits"], weight.params
        if mode == _AFFINE:
            repeats = weight.width // self.settings["group_size"] // params.scale.shape[1]
            scales = params.scale.repeat_interleave(repeats, 1).to(self.dtype)
            return {
                "weight": pack(weight.codes, bits),
                "scales": scales,
                "biases": scales * -(2 ** (bits - 1)),
            }
        codes = pack(e2m1_bits(weight.codes).to(torch.int8) - 8, bits)
        if params.sub_scale is None:
            return {"weight": codes, "scales": params.scale.to(_SCALE_DTYPES[mode])}
        largest = params.scale[0] * _LARGEST_NVFP4
        return {"weight": codes, "scales": params.sub_scale.to(_SCALE_DTYPES[mode]), "global_scale": largest}


def module_writers(model: SavedModel) -> list[ModuleWriter]:
    names, by_key = module_names(model.skeleton), defaultdict(list)
    for entry in model.entries:
        by_key[names[entry.module] + entry.name.removeprefix(entry.module)].append(entry)
    return [ModuleWriter(model, key, entries) for key, entries in by_key.items()]


def read_tensors(stored: WeightFiles, source: Source, skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors of an export, as those of the float model."""
    split_experts(skeleton)
    settings, names, tensors = source.config()["quantization"], module_names(skeleton), {}

    def read(module: str, leaf: str = "weight") -> Tensor:
        own = settings.get(names[module], settings)
        is_packed = leaf == "weight" and f"{names[module]}.scales" in stored.specs
        return _decoded(stored, f"{names[module]}.{leaf}", own if is_packed else {})

    for module, _, leaf in (key.rpartition(".") for key in skeleton.state_dict()):
        if f"{names[module]}.{leaf}" in stored.specs and not is_stack(names[module]):
            values = read(module, leaf)
            tensors[f"{module}.{leaf}"] = (
                as_stock(skeleton.get_submodule(module), values) if values.ndim == 2 else values
            )
    for parent, experts in find_experts(skeleton).items():
        for fused in experts.fused:
            tensors[f"{parent}.{fused.name}"] = torch.cat(
                [read(f"{parent}.0.{each}") for each in fused.layers], 1
            )
    return tensors


def _decoded(stored: WeightFiles, key: str, settings: Mapping[str, Any], rows: slice | None = None) -> Tensor:
    """A parameter in fp32, dequantized as MLX does it. Without `settings` it is in float."""
    if not settings:
        return stored.read(key, rows).float()
    module, mode, bits = key.rpartition(".")[0], settings["mode"], settings["bits"]
    words, scales = (
        stored.read(key, rows).view(torch.int32),
        stored.read(f"{module}.scales", rows).unsqueeze(-1),
    )
    codes = unpack(words, bits, words.shape[-1] * 32 // bits).float().add_(2 ** (bits - 1))
    codes = codes.unflatten(-1, (-1, settings["group_size"]))
    if mode == _AFFINE:
        return (codes * scales + stored.read(f"{module}.biases", rows).unsqueeze(-1)).flatten(-2)
    values = (e2m1_values(codes.int()) * scales.view(_SCALE_DTYPES[mode]).float()).flatten(-2)
    if "global_scale" in settings:
        values *= stored.read(f"{module}.global_scale", rows).view(-1, 1, 1) / _LARGEST_NVFP4
    return values
