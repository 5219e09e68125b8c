"""Products with packed weights of any grid on CUDA. `PackedWeight`'s expansion is the plain reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_qat.grids.grid import Grid, GridParams
from hf_qat.grids.levels import TableLevels, ends
from hf_qat.kernels.layouts import CudaInt4Layout, Int8Layout, PlainLayout

FEW_TOKENS = 4
"""Up to so many, reading the codes again for each token beats expanding them."""
_RUN = 8
_FLOAT8 = {torch.float8_e8m0fnu: 1, torch.float8_e4m3fn: 2}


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
        table = (
            torch.tensor(grid.levels.values, dtype=torch.float32)
            if isinstance(grid.levels, TableLevels)
            else None
        )
        if table is not None and len(table) % 2:  # FP4 has no code for its second zero
            table = torch.cat([table[:1], table])
        self._arguments = (
            torch.tensor(addresses, device=device) if len(weights) > 1 else None,
            None if table is None else table.to(device),
            *self._tensors[0],
            *(rows, width, 4 if isinstance(layout, CudaInt4Layout) else grid.bits),
            layout.inner_tiles if isinstance(layout, CudaInt4Layout) else 0,
            128 if isinstance(layout, Int8Layout) else 0,
            -8 if isinstance(layout, CudaInt4Layout) else int(ends(grid.levels)[0]),
            *(width // grid.groups(width), width // first.scale.shape[1], *first.scale.stride()),
            *(0 if each is None else _FLOAT8.get(each.dtype, 0) for each in (first.scale, first.sub_scale)),
        )

    @staticmethod
    def takes(grid: Grid, width: int) -> bool:
        return width // grid.groups(width) % _RUN == 0

    def expanded(self, dtype: torch.dtype) -> Tensor:
        """`[experts, out, in]`, rounded to `dtype` once."""
        return self._run(None, self.codes.new_empty(self._shape, dtype=dtype), None)

    def multiply(self, tokens: Tensor, experts: Tensor | None = None) -> Tensor:
        """The product of each of the `[tokens, in]` with the weight, or with that of its one of `experts`."""
        return self._run(tokens.contiguous(), tokens.new_empty(len(tokens), self._shape[1]), experts)

    def _run(self, inputs: Tensor | None, outputs: Tensor, experts: Tensor | None) -> Tensor:
        from hf_qat.kernels.dequantize_triton import read_weights

        rows, runs = 4, 128
        read_weights[-(-self._shape[1] // rows), len(outputs)](
            inputs, outputs, experts, *self._arguments, rows, runs, enable_fp_fusion=False
        )
        return outputs


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in _FLOAT8 else tensor
