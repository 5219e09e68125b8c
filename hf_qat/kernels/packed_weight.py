"""A weight that stays packed in memory."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from hf_qat.grid.quantize import QuantizedWeight, dequantize
from hf_qat.kernels.device import fastest_dtype
from hf_qat.kernels.layouts import ROW_TILE, choose_layout

_WEIGHTS_EXPANDED_AT_ONCE = 1 << 21


class PackedWeight(nn.Module):
    """Multiplies by, and looks rows up in, an `[out, in]` weight. Tied layers share one instance."""

    codes: Tensor
    scales_and_offsets: Tensor
    zero: Tensor | None

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, looked_up: bool) -> None:
        super().__init__()
        self.scheme = weight.scheme
        self.rows, self.width = weight.codes.shape
        self.looked_up = looked_up
        self._store(weight, dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self.scales_and_offsets.dtype

    def quantized(self) -> QuantizedWeight:
        codes = self.layout.rows(self.codes, 0, self.scales_and_offsets.shape[1])[: self.rows]
        return QuantizedWeight(codes, *self._grid(slice(0, self.rows)), self.scheme)

    def lookup(self, indices: Tensor) -> Tensor:
        rows = indices.flatten()
        # Unlike plain indexing, this rejects negative and padding rows as a float embedding would.
        torch.index_select(self.scales_and_offsets[0, : self.rows], 0, rows)
        weights = dequantize(self.layout.gather(self.codes, rows), *self._grid(rows))
        return weights.to(self.dtype).view(*indices.shape, self.width)

    def matmul(self, inputs: Tensor) -> Tensor:
        """`inputs @ weight.T`, never with more than a slice of the weight in float."""
        tokens = inputs.reshape(-1, self.width)
        has_no_backward = not (tokens.requires_grad and torch.is_grad_enabled())
        if has_no_backward and len(tokens) and self.layout.kernel_suits(tokens):
            table = self.scales_and_offsets.to(tokens.dtype)
            outputs = self.layout.matmul(tokens.contiguous(), self.codes, table)[:, : self.rows].contiguous()
        else:
            outputs = self._expand_and_multiply(tokens)
        return outputs.view(*inputs.shape[:-1], self.rows)

    def extra_repr(self) -> str:
        return f"{self.scheme}, {type(self.layout).__name__}"

    def _expand_and_multiply(self, tokens: Tensor) -> Tensor:
        dtype = tokens.dtype
        if tokens.device.type == "cpu" and dtype != fastest_dtype(tokens.device):
            tokens = tokens.float()
        stride = max(1, _WEIGHTS_EXPANDED_AT_ONCE // (self.width * ROW_TILE)) * ROW_TILE
        parts = []
        for start in range(0, self.rows, stride):
            codes = self.layout.rows(self.codes, start, start + stride)[: self.rows - start]
            weight = dequantize(codes, *self._grid(slice(start, start + len(codes))))
            parts.append(linear(tokens, weight.to(tokens.dtype)).to(dtype))
        return torch.cat(parts, -1)

    def _grid(self, rows: slice | Tensor) -> tuple[Tensor, Tensor | None]:
        scale = self.scales_and_offsets[:: self._scale_repeats, rows, 0].T.float()
        return scale, None if self.zero is None else self.zero[rows]

    def _store(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        self.layout = choose_layout(self.scheme, self.width, weight.codes.device, dtype, self.looked_up)
        group_size = self.width // weight.scale.shape[-1]
        kernel_group_size = self.layout.kernel_group_size if self.scheme.bits == 4 else None
        self._scale_repeats = group_size // (kernel_group_size or group_size)
        # The kernels compute code * scale + offset, from a table shaped [groups, out, 2].
        offset = torch.zeros_like(weight.scale) if weight.zero is None else -weight.zero * weight.scale
        table = torch.stack([weight.scale.T, offset.T], -1).repeat_interleave(self._scale_repeats, 0)
        self.register_buffer("codes", self.layout.pack(weight.codes))
        self.register_buffer("scales_and_offsets", pad(table, (0, 0, 0, -self.rows % ROW_TILE)).to(dtype))
        self.register_buffer("zero", weight.zero)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        """A layout is valid on one kind of device, so `.to()` packs the codes again."""
        target = fn(self.scales_and_offsets.new_empty(0))
        if (target.device, target.dtype) != (self.codes.device, self.dtype):
            self._store(self.quantized().to(target.device), target.dtype)
        return self
