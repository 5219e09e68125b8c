"""Weights whose products `torch.export` can trace: no branch depends on the number of tokens."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from hf_qat.errors import QATError
from hf_qat.grids.grid import GridParams
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import QuantizedWeight, Scheme
from hf_qat.integrations.private_names import assert_in_graph
from hf_qat.kernels.layouts import ROW_TILE, CpuInt4Layout, choose_layout
from hf_qat.kernels.packed_weight import EXACT_LOGITS


class FloatWeight(nn.Module):
    """An `[out, in]` weight that keeps its dtype, between fp32 activations."""

    scheme = None
    values: Tensor

    def __init__(self, values: Tensor, operands: torch.dtype) -> None:
        super().__init__()
        self.operands = operands
        self.register_buffer("values", values.contiguous())

    def expanded(self) -> Tensor:
        return self.values.float()

    def lookup(self, indices: Tensor) -> Tensor:
        return self.values[indices].float()

    def matmul(self, inputs: Tensor) -> Tensor:
        dtype = torch.float32 if self.operands == torch.float32 else self.values.dtype
        return linear(inputs.to(dtype), self.values.to(dtype)).float()


class Int4Weight(nn.Module):
    """A symmetric weight on torch's INT4 kernel for CPUs. An 8-bit code is held as two of four bits.

    The kernel is only fast for `operands` in bf16, and exact for those in fp32.
    """

    codes: Tensor
    table: Tensor

    def __init__(self, weight: QuantizedWeight, operands: torch.dtype) -> None:
        super().__init__()
        self.scheme, self.rows, self.width = weight.scheme, len(weight.codes), weight.width
        codes, scale = weight.codes, weight.params.scale
        grid = IntegerGrid(4, self.width // scale.shape[1])
        self.layout = choose_layout(grid, self.width, codes.device, operands, may_widen=True)
        if not isinstance(self.layout, CpuInt4Layout):
            raise QATError("This build of torch has no INT4 kernel that is known to work: install another.")
        table = torch.stack([scale, torch.zeros_like(scale)], -1)
        if self.scheme.grid.bits > 4:
            codes = torch.cat([codes >> 4, (codes & 15) - 8])
            table = torch.cat([16 * table, torch.stack([scale, 8 * scale], -1)])
        self.parts = len(codes) // self.rows
        table = table.transpose(0, 1).repeat_interleave(grid.group_size // self.layout.kernel_group_size, 0)
        self.register_buffer("codes", self.layout.pack(codes))
        self.register_buffer("table", pad(table, (0, 0, 0, -len(codes) % ROW_TILE)).to(operands).contiguous())

    def expanded(self) -> Tensor:
        """Gemma's embedding asks for this only to read its dtype, so a compiled graph drops it."""
        return self.lookup(torch.arange(self.rows))

    def lookup(self, indices: Tensor) -> Tensor:
        def part(rows: Tensor) -> Tensor:
            codes = self.layout.gather(self.codes, rows).unflatten(1, (len(self.table), -1))
            table = self.table[:, rows].transpose(0, 1).float()
            return codes * table[..., :1] + table[..., 1:]

        first, *others = (part(indices.flatten() + index * self.rows) for index in range(self.parts))
        return sum(others, first).reshape(*indices.shape, self.width)

    def matmul(self, inputs: Tensor) -> Tensor:
        tokens = inputs.reshape(-1, self.width).to(self.table.dtype)
        outputs = self.layout.matmul(tokens, self.codes, self.table)[:, : self.parts * self.rows].float()
        return outputs.view(*inputs.shape[:-1], self.parts, self.rows).sum(-2)


class LayoutGuard(nn.Module):
    """Fails where the kernel reads codes in another order, as it does with another instruction set."""

    expected: Tensor

    def __init__(self) -> None:
        super().__init__()
        codes = torch.randint(
            -8, 8, (2 * ROW_TILE, 32), dtype=torch.int8, generator=torch.Generator().manual_seed(0)
        )
        weight = QuantizedWeight(codes, GridParams(torch.ones(len(codes), 1)), Scheme(IntegerGrid(4, 32)))
        self.weight, self.built_for = (
            Int4Weight(weight, torch.bfloat16),
            torch.backends.cpu.get_cpu_capability(),
        )
        self.register_buffer("expected", codes.float().sum(1))

    def forward(self) -> None:
        assert_in_graph(
            (self.weight.matmul(torch.ones(1, 32)) == self.expected).all(),
            f"This package was built for {self.built_for}: set ATEN_CPU_CAPABILITY={self.built_for.lower()}, "
            "or export the model on this machine.",
        )


def with_exact_largest(logits: Tensor, hidden: Tensor, head: FloatWeight | Int4Weight) -> Tensor:
    """Logits in bf16 have steps of up to 0.5, so the likely tokens' are worked out again in fp32."""
    rows = logits.topk(min(EXACT_LOGITS, len(logits)), sorted=False).indices
    return logits.scatter(0, rows, (head.lookup(rows) * hidden).sum(-1))
