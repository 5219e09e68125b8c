"""A weight that stays packed in memory."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from hf_qat.grid.activations import fake_quantize_inputs, round_inputs
from hf_qat.grid.quantize import QuantizedWeight, dequantize, from_codes
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels.device import fastest_dtype
from hf_qat.kernels.integer import integer_product
from hf_qat.kernels.layouts import ROW_TILE, Int8Layout, PlainLayout, choose_layout
from hf_qat.kernels.projection import WEIGHTS_EXPANDED_AT_ONCE

_EXACT_LOGITS = 128


class Stored(Protocol):
    """A `QuantizedWeight`, or something that unpacks its codes a slice at a time."""

    @property
    def scheme(self) -> Scheme: ...
    @property
    def scale(self) -> Tensor: ...
    @property
    def zero(self) -> Tensor | None: ...
    @property
    def input_scale(self) -> Tensor | None: ...
    @property
    def width(self) -> int: ...
    def code_rows(self, rows: slice) -> Tensor: ...


class PackedWeight(nn.Module):
    """Multiplies by, and looks rows up in, an `[out, in]` weight. Tied layers share one instance."""

    codes: Tensor
    scales_and_offsets: Tensor
    zero: Tensor | None
    input_scale: Tensor | None

    def __init__(self, weight: Stored, dtype: torch.dtype, looked_up: bool, may_widen: bool = False) -> None:
        super().__init__()
        self.scheme, self.rows, self.width = weight.scheme, len(weight.scale), weight.width
        self.looked_up, self.may_widen = looked_up, may_widen
        self.decodes_in_bf16 = self.is_head = False
        self._store(weight, dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self.scales_and_offsets.dtype

    def decode_in_bf16(self, is_head: bool) -> None:
        """Lets inputs in fp32 or fp16 be rounded to bf16, the only dtype that the kernels are fast in."""
        self.decodes_in_bf16, self.is_head = True, is_head
        if self._layout_for(self.codes.device, self.dtype) != self.layout:
            self._store(self.quantized(), self.dtype)

    def quantized(self) -> QuantizedWeight:
        codes = self.layout.rows(self.codes, 0, self.scales_and_offsets.shape[1])[: self.rows]
        return QuantizedWeight(codes, *self._grid(slice(0, self.rows)), self.scheme, self.input_scale)

    def expanded(self) -> Tensor:
        weight = self.scales_and_offsets.new_empty(self.rows, self.width)
        for rows in self._slices():
            weight[rows] = self._expanded(rows, self.dtype)
        return weight

    def lookup(self, indices: Tensor) -> Tensor:
        rows = indices.flatten()
        # Unlike plain indexing, this rejects negative and padding rows as a float embedding would.
        torch.index_select(self.scales_and_offsets[0, : self.rows], 0, rows)
        weights = dequantize(self.layout.gather(self.codes, rows), *self._grid(rows))
        return weights.to(self.dtype).view(*indices.shape, self.width)

    def matmul(self, inputs: Tensor) -> Tensor:
        """`inputs @ weight.T`, never with more than a slice of the weight in float."""
        tokens = inputs.reshape(-1, self.width)
        if not tokens.numel():  # as for a head whose caller makes the logits itself
            return inputs.new_empty(*inputs.shape[:-1], self.rows)
        has_no_backward = not (tokens.requires_grad and torch.is_grad_enabled())
        if has_no_backward and self.scheme.is_w8a8 and isinstance(self.layout, Int8Layout):
            return self._multiply_integers(tokens).view(*inputs.shape[:-1], self.rows)
        if self.scheme.activations:
            tokens = fake_quantize_inputs(tokens, self.input_scale, self.scheme.activations)
        operand = tokens.bfloat16() if self._may_round(inputs) else tokens
        if has_no_backward and self.layout.kernel_suits(operand):
            table = self.scales_and_offsets.to(operand.dtype)
            outputs = self.layout.matmul(operand.contiguous(), self.codes, table).to(tokens.dtype)
            if self.rows % ROW_TILE:
                outputs = outputs[:, : self.rows].contiguous()
            if self.is_head and operand is not tokens:
                self._redo_largest(outputs, tokens)
        else:
            outputs = self._expand_and_multiply(tokens)
        return outputs.view(*inputs.shape[:-1], self.rows)

    def extra_repr(self) -> str:
        return f"{self.scheme}, {type(self.layout).__name__}"

    def _may_round(self, inputs: Tensor) -> bool:
        """On a CPU, only in a step of decoding: a prompt would gain little, so it stays exact."""
        is_one_position = inputs.ndim == 1 or inputs.shape[-2] == 1
        return self.decodes_in_bf16 and (is_one_position or not inputs.is_cpu)

    def _redo_largest(self, logits: Tensor, tokens: Tensor) -> None:
        """GPT-2's logits lie near -100, where bf16 has steps of 0.5. The likely tokens get exact ones."""
        rows = logits.topk(min(_EXACT_LOGITS, self.rows), sorted=False).indices
        exact = (self.lookup(rows).float() * tokens.unsqueeze(1)).sum(-1)
        logits.scatter_(1, rows, exact.to(logits.dtype))

    def _multiply_integers(self, tokens: Tensor) -> Tensor:
        codes, scale = round_inputs(tokens, self.input_scale, self.scheme.activations)
        sums = integer_product(codes, self.codes)[:, : self.rows]
        return (sums * scale).mul_(self.scales_and_offsets[0, : self.rows, 0]).to(tokens.dtype)

    def _expand_and_multiply(self, tokens: Tensor) -> Tensor:
        dtype = tokens.dtype
        if tokens.device.type == "cpu" and dtype != fastest_dtype(tokens.device):
            tokens = tokens.float()
        slices = self._slices(WEIGHTS_EXPANDED_AT_ONCE * 4 // tokens.itemsize)
        parts = [linear(tokens, self._expanded(rows, tokens.dtype)).to(dtype) for rows in slices]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _slices(self, weights: int = WEIGHTS_EXPANDED_AT_ONCE) -> Iterator[slice]:
        stride = max(1, weights // (self.width * ROW_TILE)) * ROW_TILE
        return (slice(start, start + stride) for start in range(0, self.rows, stride))

    def _expanded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Levels and scales are exact in 16 bits, so only their product is rounded."""
        codes = self.layout.floats(self.codes, rows.start, rows.stop, dtype)[: self.rows - rows.start]
        scale, zero = self._grid(slice(rows.start, rows.start + len(codes)))
        return from_codes(codes, scale.to(dtype), zero)

    def _grid(self, rows: slice | Tensor) -> tuple[Tensor, Tensor | None]:
        scale = self.scales_and_offsets[:: self._scale_repeats, rows, 0].T.float()
        return scale, None if self.zero is None else self.zero[rows]

    def _layout_for(self, device: torch.device, dtype: torch.dtype) -> PlainLayout:
        operand = torch.bfloat16 if self.decodes_in_bf16 else dtype
        is_looked_up = self.looked_up or (self.is_head and operand != dtype)
        return choose_layout(self.scheme, self.width, device, operand, is_looked_up, self.may_widen)

    def _store(self, weight: Stored, dtype: torch.dtype) -> None:
        self.layout = self._layout_for(weight.scale.device, dtype)
        self._scale_repeats = self.width // weight.scale.shape[-1] // self.layout.kernel_group_size
        # The kernels compute code * scale + offset, from a table shaped [groups, out, 2].
        offset = torch.zeros_like(weight.scale) if weight.zero is None else -weight.zero * weight.scale
        table = torch.stack([weight.scale.T, offset.T], -1).repeat_interleave(self._scale_repeats, 0)
        self.register_buffer(
            "codes", torch.cat([self.layout.pack(weight.code_rows(r)) for r in self._slices()])
        )
        self.register_buffer("scales_and_offsets", pad(table, (0, 0, 0, -self.rows % ROW_TILE)).to(dtype))
        self.register_buffer("zero", weight.zero)
        self.register_buffer("input_scale", weight.input_scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        """A layout is valid on one kind of device, so `.to()` packs the codes again."""
        target = fn(self.scales_and_offsets.new_empty(0))
        if (target.device, target.dtype) != (self.codes.device, self.dtype):
            self._store(self.quantized().to(target.device), target.dtype)
        return self
