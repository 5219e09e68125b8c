"""A weight that stays packed in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hf_qat.grids.activations import fake_quantize_inputs, round_inputs
from hf_qat.grids.grid import GridParams
from hf_qat.grids.quantize import dequantize, from_positions
from hf_qat.grids.scheme import QuantizedWeight, Scheme
from hf_qat.kernels.compiling import SMALLEST_FUSED, run_kernel
from hf_qat.kernels.dequantize import FEW_TOKENS, CppWeight, TritonWeights, is_readable
from hf_qat.kernels.device import fastest_dtype
from hf_qat.kernels.integer import integer_product
from hf_qat.kernels.layouts import ROW_TILE, Int8Layout, PlainLayout, choose_layout
from hf_qat.kernels.products import linear
from hf_qat.kernels.projection import WEIGHTS_EXPANDED_AT_ONCE

EXACT_LOGITS = 128
_MORE_ON_ACCELERATORS = 32


class Stored(Protocol):
    """A `QuantizedWeight`, or something that unpacks its codes a slice at a time."""

    @property
    def scheme(self) -> Scheme: ...
    @property
    def params(self) -> GridParams: ...
    @property
    def input_scale(self) -> Tensor | None: ...
    @property
    def width(self) -> int: ...
    def code_rows(self, rows: slice) -> Tensor: ...


class PackedWeight(nn.Module):
    """Multiplies by, and looks rows up in, an `[out, in]` weight. Tied layers share one instance."""

    codes: Tensor
    scales_and_offsets: Tensor
    """The table that a layout's kernel reads, in the dtype of the outputs. It is empty without a kernel."""
    input_scale: Tensor | None
    _reader: Any
    """The `CppWeight` or `TritonWeights` of these buffers, once one has been needed."""

    def __init__(self, weight: Stored, dtype: torch.dtype, may_widen: bool = False) -> None:
        super().__init__()
        self.scheme, self.rows, self.width = weight.scheme, len(weight.params.scale), weight.width
        self.may_widen = may_widen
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
        codes = self.layout.rows(self.codes, 0, self.rows + -self.rows % ROW_TILE)[: self.rows]
        return QuantizedWeight(codes, self._params(slice(0, self.rows)), self.scheme, self.input_scale)

    def stored(self) -> tuple[Tensor, GridParams]:
        """The codes in their layout, and the parameters in their own dtypes."""
        stored = {name: getattr(self, name) for name in self.scheme.grid.specs}
        if self._has_kernel:
            stored["scale"] = self.scales_and_offsets[:: self._scale_repeats, :, 0].T
        return self.codes, GridParams(**stored)

    def expanded(self) -> Tensor:
        weight = self.scales_and_offsets.new_empty(self.rows, self.width)
        for rows in self._slices(weight.device):
            weight[rows] = self._expanded(rows, self.dtype)
        return weight

    def lookup(self, indices: Tensor) -> Tensor:
        rows = indices.flatten()
        # Unlike plain indexing, this rejects negative and padding rows as a float embedding would.
        torch.index_select(self.codes.new_empty(1).expand(self.rows), 0, rows)
        weights = dequantize(
            self.layout.gather(self.codes, rows), self.scheme.grid.scales(self._params(rows))
        )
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
        elif has_no_backward and len(tokens) <= FEW_TOKENS and tokens.device == self.codes.device:
            outputs = self._by_own_kernel(
                lambda reader: reader.multiply(tokens), partial(self._expand_and_multiply, tokens)
            )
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
        rows = logits.topk(min(EXACT_LOGITS, self.rows), sorted=False).indices
        exact = (self.lookup(rows).float() * tokens.unsqueeze(1)).sum(-1)
        logits.scatter_(1, rows, exact.to(logits.dtype))

    def _multiply_integers(self, tokens: Tensor) -> Tensor:
        codes, scale = round_inputs(tokens, self.input_scale, self.scheme.activations)
        sums = integer_product(codes, self.codes)[:, : self.rows]
        return (sums * scale).mul_(self.scales_and_offsets[0, : self.rows, 0]).to(tokens.dtype)

    def _by_own_kernel(self, use: Callable[[Any], Tensor], plain: Callable[[], Tensor]) -> Tensor:
        """Hands a `CppWeight` or `TritonWeights` to `use`, or runs `plain` where neither suits."""

        def run() -> Tensor:
            if self._reader is None or self._reader.codes is not codes:  # Accelerate moves buffers by itself
                if codes.is_cpu:
                    self._reader = CppWeight(self.layout, *self.stored())
                else:
                    self._reader = TritonWeights(self.layout, self.rows, [self.stored()])
            return use(self._reader)

        # On a CPU, a small weight is not worth a compilation, and torch's layouts are torch's to read.
        codes, is_small = self.codes, self.rows * self.width < SMALLEST_FUSED or self.width < 32
        suits = is_readable(self.scheme.grid, self.width) and not (
            codes.is_cpu and (self._has_kernel or is_small)
        )
        if not suits or torch.compiler.is_compiling():
            return plain()
        return run_kernel(codes.device, {"cpu": run, "cuda": run}, plain)

    def _expand_and_multiply(self, tokens: Tensor) -> Tensor:
        dtype, fastest = tokens.dtype, fastest_dtype(tokens.device)
        if tokens.is_cpu:
            tokens = tokens if dtype == fastest else tokens.float()
        elif (
            self.decodes_in_bf16 and not self.is_head and (dtype, fastest) == (torch.float32, torch.bfloat16)
        ):
            tokens = tokens.bfloat16()
        slices = self._slices(tokens.device, WEIGHTS_EXPANDED_AT_ONCE * 4 // tokens.itemsize)
        parts = [linear(tokens, self._expanded(rows, tokens.dtype)).to(dtype) for rows in slices]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _slices(self, device: torch.device, weights: int = WEIGHTS_EXPANDED_AT_ONCE) -> Iterator[slice]:
        weights *= 1 if device.type == "cpu" else _MORE_ON_ACCELERATORS
        stride = max(1, weights // (self.width * ROW_TILE)) * ROW_TILE
        return (slice(start, start + stride) for start in range(0, self.rows, stride))

    def _expanded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return self._by_own_kernel(
            lambda reader: reader.rows(rows, dtype), partial(self._plainly_expanded, rows, dtype)
        )

    def _plainly_expanded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """The weight is rounded to `dtype` once. Only a kernel's levels and steps are exact in 16 bits."""
        exact = dtype if self._has_kernel else torch.float32
        codes = self.layout.floats(self.codes, rows.start, rows.stop, exact)[: self.rows - rows.start]
        scales = self.scheme.grid.scales(self._params(slice(rows.start, rows.start + len(codes))))
        return from_positions(codes, scales.map(lambda each: each.to(exact))).to(dtype)

    @property
    def _has_kernel(self) -> bool:
        return type(self.layout) is not PlainLayout

    def _params(self, rows: slice | Tensor) -> GridParams:
        return self.stored()[1].map(lambda each: each[rows].float())

    def _layout_for(self, device: torch.device, dtype: torch.dtype) -> PlainLayout:
        operand = torch.bfloat16 if self.decodes_in_bf16 else dtype
        return choose_layout(self.scheme.grid, self.width, device, operand, self.may_widen)

    def _store(self, weight: Stored, dtype: torch.dtype) -> None:
        """The parameters keep their stored dtypes: 16 bits would not hold the products of some grids'."""
        params, specs = weight.params, self.scheme.grid.specs
        self.layout, self._reader = self._layout_for(params.scale.device, dtype), None
        codes = torch.cat(
            [self.layout.pack(weight.code_rows(rows)) for rows in self._slices(params.scale.device)]
        )
        buffers: dict[str, Tensor | None] = {"codes": codes, "input_scale": weight.input_scale}
        buffers |= {name: each.to(specs[name].dtype).contiguous() for name, each in params.by_name().items()}
        if self._has_kernel:
            buffers |= {"scale": None, "scales_and_offsets": self._kernel_table(params).to(dtype)}
        else:
            buffers["scales_and_offsets"] = params.scale.new_empty(0, dtype=dtype)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def _kernel_table(self, params: GridParams) -> Tensor:
        """`[groups, out, 2]`, for code * scale + offset."""
        scale, zero = params.scale, params.zero_point
        self._scale_repeats = self.width // scale.shape[-1] // self.layout.kernel_group_size
        offset = torch.zeros_like(scale) if zero is None else -zero * scale
        table = torch.stack([scale.T, offset.T], -1).repeat_interleave(self._scale_repeats, 0)
        return pad(table, (0, 0, 0, -self.rows % ROW_TILE))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        """A layout is valid on one kind of device, so `.to()` packs the codes again."""
        target = fn(self.scales_and_offsets.new_empty(0))
        if (target.device, target.dtype) != (self.codes.device, self.dtype):
            self._store(self.quantized().to(target.device), target.dtype)
        return self
