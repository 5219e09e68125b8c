"""Products with packed weights of any grid. `PackedWeight`'s expansion is the plain reference."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.levels import TableLevels, ends
from hf_qat.kernels.compiling import address, cpp_library
from hf_qat.kernels.layouts import CudaInt4Layout, Int8Layout, PlainLayout

FEW_TOKENS = 4
"""Up to so many, the codes are read again for each token, and not expanded. It has not been tuned."""
_RUN = 8
_SOURCE = Path(__file__).with_suffix(".cpp")
_FLOAT8 = {torch.float8_e8m0fnu: 1, torch.float8_e4m3fn: 2}
_CPP_TYPES = {
    None: "Absent",
    torch.float32: "float",
    torch.float16: "Half",
    torch.float8_e4m3fn: "E4M3",
    torch.float8_e8m0fnu: "E8M0",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
}


def is_readable(grid: Grid, width: int) -> bool:
    """The kernels read runs of codes, each of which must lie in one group."""
    return width // grid.groups(width) % _RUN == 0


class CppWeight:
    """A packed weight in the plain layout, as the CPU's kernels read it."""

    def __init__(self, layout: PlainLayout, codes: Tensor, params: GridParams) -> None:
        grid, self._width, self.codes = layout.grid, layout.width, codes
        self._tensors = [codes, *params]
        self._macros = (
            *(
                f"{name.upper()}={_CPP_TYPES[None if each is None else each.dtype]}"
                for name, each in params._asdict().items()
            ),
            *(
                f"BITS={grid.bits}",
                f"WIDTH={self._width}",
                f"GROUP={self._width // grid.groups(self._width)}",
            ),
            f"BLOCK={self._width // params.scale.shape[1]}",
        )
        if (table := _table(grid)) is None:
            self._macros += (f"LOWEST={int(ends(grid.levels)[0])}",)
        else:
            unit = 1 if all(float(level).is_integer() for level in table) else 0.5
            quads = struct.unpack("<4I", struct.pack("16b", *(int(level / unit) for level in table)))
            self._macros += f"TABLE={','.join(map(hex, quads))}", f"UNIT={unit}"

    def rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        start, stop, _ = rows.indices(len(self.codes))
        outputs = self.codes.new_empty(stop - start, self._width, dtype=torch.float32)
        self._call(
            "expand", ctypes.c_int64(start), ctypes.c_int64(stop), torch.get_num_threads(), address(outputs)
        )
        return outputs.to(dtype)

    def multiply(self, tokens: Tensor) -> Tensor:
        inputs = tokens.float().contiguous()
        outputs = inputs.new_empty(len(tokens), len(self.codes))
        given = address(inputs), ctypes.c_int64(len(tokens)), address(outputs)
        self._call("multiply", ctypes.c_int64(len(self.codes)), torch.get_num_threads(), *given)
        return outputs.to(tokens.dtype)

    def _call(self, name: str, *arguments: object) -> None:
        weight = (ctypes.c_void_p * len(self._tensors))(*map(address, self._tensors))
        getattr(cpp_library(_SOURCE, self._macros), name)(weight, *arguments)


class TritonWeights:
    """One packed weight, or those of all experts, as the Triton kernel reads them.

    Experts stay where they are, and the kernel finds their tensors in a table of addresses.
    """

    def __init__(self, layout: PlainLayout, rows: int, weights: Sequence[tuple[Tensor, GridParams]]) -> None:
        """`weights` has the codes and the stored parameters of each."""
        grid, width, (self.codes, first) = layout.grid, layout.width, weights[0]
        self._shape, device = (len(weights), rows, width), self.codes.device
        self._tensors = [[codes.view(torch.int32), *params.map(_as_bytes)] for codes, params in weights]
        addresses = [[0 if each is None else each.data_ptr() for each in own] for own in self._tensors]
        table = _table(grid)
        self._arguments = (
            torch.tensor(addresses, device=device) if len(weights) > 1 else None,
            None if table is None else torch.tensor(table, dtype=torch.float32, device=device),
            *self._tensors[0],
            *(width, 4 if isinstance(layout, CudaInt4Layout) else grid.bits),
            layout.inner_tiles if isinstance(layout, CudaInt4Layout) else 0,
            128 if isinstance(layout, Int8Layout) else 0,
            -8 if isinstance(layout, CudaInt4Layout) else int(ends(grid.levels)[0]),
            *(width // grid.groups(width), width // first.scale.shape[1], *first.scale.stride()),
            *(0 if each is None else _FLOAT8.get(each.dtype, 0) for each in (first.scale, first.sub_scale)),
        )

    def expanded(self, dtype: torch.dtype) -> Tensor:
        """`[experts, out, in]`, rounded to `dtype` once."""
        return self._run(None, self.codes.new_empty(self._shape, dtype=dtype), None)

    def rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Some rows of the first weight."""
        start, stop, _ = rows.indices(self._shape[1])
        return self._run(
            None, self.codes.new_empty(1, stop - start, self._shape[2], dtype=dtype), None, start
        )[0]

    def multiply(self, tokens: Tensor, experts: Tensor | None = None) -> Tensor:
        """The product of each of the `[tokens, in]` with the weight, or with that of its one of `experts`."""
        return self._run(tokens.contiguous(), tokens.new_empty(len(tokens), self._shape[1]), experts)

    def _run(self, inputs: Tensor | None, outputs: Tensor, experts: Tensor | None, first: int = 0) -> Tensor:
        from hf_qat.kernels.dequantize_triton import read_weights

        height, rows, runs = outputs.shape[1], 4, 128
        read_weights[-(-height // rows), len(outputs)](
            inputs, outputs, experts, first, height, *self._arguments, rows, runs, enable_fp_fusion=False
        )
        return outputs


def _table(grid: Grid) -> tuple[float, ...] | None:
    """The level of each stored code, unless they are a run of integers. FP4 leaves its lowest code unused."""
    if not isinstance(grid.levels, TableLevels):
        return None
    return (0,) * (len(grid.levels.values) % 2) + grid.levels.values


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in _FLOAT8 else tensor
