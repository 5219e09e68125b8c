"""The table of grids, the scheme that gives a layer one of them, and a weight quantized by a scheme."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_qat.errors import QATError
from hf_qat.grids.activations import FP4, STATIC
from hf_qat.grids.fp4 import MXFP4Grid, NVFP4Grid
from hf_qat.grids.grid import PER_CHANNEL, Grid, GridParams
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.k_quants import KQuantGrid
from hf_qat.grids.levels import integers
from hf_qat.grids.quantize import dequantize
from hf_qat.grids.signed import NON_LINEAR, SignedGrid
from hf_qat.grids.super_blocks import SuperBlockGrid

GGML_GRIDS: dict[str, Grid] = {
    grid.name: grid
    for grid in (
        KQuantGrid("q2_k", 2, group_size=16, sub_bits=4),
        SuperBlockGrid("q3_k", 3, integers(3), group_size=16, sub_bits=6),
        SuperBlockGrid("iq4_xs", 4, NON_LINEAR, group_size=32, sub_bits=6),
        SignedGrid("iq4_nl", 4, NON_LINEAR),
        SignedGrid("q4_0", 4, integers(4)),
        KQuantGrid("q4_k", 4, group_size=32, sub_bits=6),
        SignedGrid("q5_0", 5, integers(5)),
        KQuantGrid("q5_k", 5, group_size=32, sub_bits=6),
        SuperBlockGrid("q6_k", 6, integers(6), group_size=16, sub_bits=8),
        SignedGrid("q8_0", 8, integers(8)),
    )
}
"""llama.cpp's own types, from the smallest in a GGUF file to the largest."""
NAMED_GRIDS: dict[str, Grid] = GGML_GRIDS | {grid.name: grid for grid in (NVFP4Grid(), MXFP4Grid())}
"""Those that their name fixes whole. The integer grid is shaped by `bits`, `group_size` and `symmetric`."""
MIXED = "gguf"
"""The value of `grid` that leaves open which of llama.cpp's types each layer gets."""
MIX_SETTINGS = {"bits": 4, "group_size": "auto", "symmetric": True, "signed_scales": "auto"}
"""The settings of the integer grid that say nothing against a mix."""
FP4_GRIDS = (NVFP4Grid.name, MXFP4Grid.name)


def require_fp4_weights(name: str, activations: str | None) -> None:
    """Refuses FP4 activations beside a grid of another kind, which no kernel multiplies them with."""
    if activations == FP4 and name not in FP4_GRIDS:
        raise QATError(
            f"activations='fp4' needs FP4 weights, not grid={name!r}: use grid='nvfp4' or grid='mxfp4', or "
            "drop activations."
        )


def require_agreement(name: str, settings: Mapping[str, Any], prefix: str = "") -> None:
    """Refuses settings of the integer grid that contradict a named one."""
    for key, value in MIX_SETTINGS.items() if name == MIXED else ():
        if settings.get(key, value) != value:
            raise QATError(
                f"{key}={settings[key]!r} contradicts grid={name!r}, which chooses a type for each tensor: "
                "drop it, and set the size with the recipe's --max_size, or use grid='int'."
            )
    if (grid := NAMED_GRIDS.get(name)) is None:
        return
    agreeing: dict[str, tuple[object, ...]] = {"bits": (grid.bits,), "symmetric": (True,)}
    agreeing["group_size"] = ("auto", grid.group_size)
    is_signed = any(spec.lowest < 0 for key, spec in grid.specs.items() if key.endswith("scale"))
    agreeing["signed_scales"] = ("auto", is_signed)
    for key, values in agreeing.items():
        if key in settings and settings[key] not in values:
            raise QATError(
                f"{prefix}{key}={settings[key]!r} contradicts grid={name!r}, which has {grid.bits}-bit codes "
                f"in groups of {grid.group_size} with {'signed' if is_signed else 'positive'} scales: "
                "drop it, or use grid='int'."
            )


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized."""

    grid: Grid
    activations: str | None = None
    """How the layer's inputs are quantized: DYNAMIC, STATIC, FP4 like the weights, or not at all."""

    @property
    def has_input_scale(self) -> bool:
        """Whether one scale for all inputs is observed and saved."""
        return self.activations == STATIC or (self.activations == FP4 and isinstance(self.grid, NVFP4Grid))

    @property
    def is_w8a8(self) -> bool:
        """Whether one integer product, scaled afterwards, gives the layer's output."""
        is_int8 = self.grid in (IntegerGrid(8, PER_CHANNEL), IntegerGrid(8, PER_CHANNEL, signed_scales=True))
        return bool(self.activations) and is_int8

    def __str__(self) -> str:
        return f"{self.grid}, {self.activations} activations" if self.activations else str(self.grid)


@dataclass(frozen=True)
class QuantizedWeight:
    """All that a saved layer holds: `[out, in]` int8 codes, and the grid's parameters in fp32."""

    codes: Tensor
    params: GridParams
    scheme: Scheme
    input_scale: Tensor | None = None
    """If the scheme `has_input_scale`."""

    @property
    def width(self) -> int:
        return self.codes.shape[-1]

    def code_rows(self, rows: slice) -> Tensor:
        return self.codes[rows]

    def dequantize(self) -> Tensor:
        return dequantize(self.codes, self.scheme.grid.scales(self.params))

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """With the rows of the codes and of each parameter chosen or reordered alike."""
        return replace(self, codes=change(self.codes), params=self.params.map(change))

    def to(self, device: torch.device) -> "QuantizedWeight":
        input_scale = None if self.input_scale is None else self.input_scale.to(device)
        return replace(self.map_rows(lambda each: each.to(device)), input_scale=input_scale)
