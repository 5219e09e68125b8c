"""How packed codes lie in memory. Each of torch's INT4 kernels wants an order of its own."""

from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_qat.grids.grid import Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.packing import pack, unpack
from hf_qat.kernels.device import fastest_dtype

_KERNEL_GROUP_SIZES = (256, 128, 64, 32)
# Layouts pad a weight to a multiple of this many rows, and slices of rows start at one.
ROW_TILE = 64


@dataclass(frozen=True)
class PlainLayout:
    """The order of the saved file. It has no kernel, holds any grid, and is the others' reference."""

    grid: Grid
    width: int

    def pack(self, codes: Tensor) -> Tensor:
        return pack(codes, self.grid.bits)

    def rows(self, data: Tensor, start: int, stop: int) -> Tensor:
        """The codes of a run of rows. Padding rows may follow the last real one."""
        return unpack(data[start:stop], self.grid.bits, self.width)

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        """The codes of the rows with these indices."""
        return unpack(data[rows], self.grid.bits, self.width)

    def floats(self, data: Tensor, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """`rows` in `dtype`, in whichever order of memory is the quickest to make."""
        return self.rows(data, start, stop).to(dtype)

    def kernel_suits(self, inputs: Tensor) -> bool:
        """Whether `matmul` beats expanding the weight for these `[tokens, width]` inputs."""
        return False

    def matmul(self, inputs: Tensor, data: Tensor, scales_and_offsets: Tensor) -> Tensor:
        raise NotImplementedError("The plain layout has no kernel.")

    @property
    def kernel_group_size(self) -> int:
        """The inputs to one entry of the kernel's table of scales. Wider groups repeat theirs."""
        return self.width // self.grid.groups(self.width)


@dataclass(frozen=True)
class Int8Layout(PlainLayout):
    """A byte for each code, and one symmetric scale for each row."""

    @staticmethod
    def takes(grid: Grid, width: int) -> bool:
        is_int8 = isinstance(grid, IntegerGrid) and grid.bits == 8 and grid.symmetric
        return is_int8 and grid.groups(width) == 1 and width % 16 == 0

    def pack(self, codes: Tensor) -> Tensor:
        return pad(codes, (0, 0, 0, -len(codes) % ROW_TILE))

    def rows(self, data: Tensor, start: int, stop: int) -> Tensor:
        return data[start:stop]

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        return data[rows]

    def kernel_suits(self, inputs: Tensor) -> bool:
        return _cpu_kernel_suits(inputs) if inputs.is_cpu else inputs.is_cuda and len(inputs) <= 4

    def matmul(self, inputs: Tensor, data: Tensor, scales_and_offsets: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(inputs, data, scales_and_offsets[0, :, 0].contiguous())


@dataclass(frozen=True)
class _Int4Layout(PlainLayout):
    """What torch's INT4 kernels share. Narrower codes take four bits each too."""

    @staticmethod
    def takes(grid: Grid, width: int) -> bool:
        """The kernels compute code * scale + offset, with scales that are exact in 16 bits."""
        return (
            isinstance(grid, IntegerGrid)
            and grid.bits <= 4
            and _Int4Layout(grid, width).kernel_group_size > 0
        )

    @cached_property
    def kernel_group_size(self) -> int:
        """The largest group that the kernels take and that divides ours, or 0."""
        group_size = super().kernel_group_size
        return next((size for size in _KERNEL_GROUP_SIZES if group_size % size == 0), 0)


@dataclass(frozen=True)
class CpuInt4Layout(_Int4Layout):
    """Blocks of rows, stored column by column. A byte holds a row and the one half a block below it."""

    block_rows: int

    def pack(self, codes: Tensor) -> Tensor:
        return torch._convert_weight_to_int4pack_for_cpu(_padded_unsigned(codes).to(torch.int32), 1)

    def rows(self, data: Tensor, start: int, stop: int) -> Tensor:
        blocks = data[start:stop].view(torch.int8).view(-1, self.width, self.block_rows // 2).mT.contiguous()
        return torch.cat([blocks, blocks >> 4], 1).bitwise_and_(15).sub_(8).flatten(0, 1)

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        half = self.block_rows // 2
        pairs = data.view(torch.int8).view(-1, self.width, half)[rows // self.block_rows, :, rows % half]
        shift = (rows % self.block_rows // half * 4).to(torch.int8)
        return (pairs >> shift.unsqueeze(-1)).bitwise_and_(15).sub_(8)

    def kernel_suits(self, inputs: Tensor) -> bool:
        return _cpu_kernel_suits(inputs)

    def floats(self, data: Tensor, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Transposed in memory, as the codes are: transposing bytes would take longer than all the rest."""
        words = data[start:stop].view(-1, self.width, self.block_rows // 2).view(torch.int64).transpose(0, 1)
        columns = torch.stack([words, words >> 4], 2).view(self.width, -1).view(torch.int8)
        return columns.bitwise_and_(15).sub_(8).to(dtype).T

    def matmul(self, inputs: Tensor, data: Tensor, scales_and_offsets: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(inputs, data, self.kernel_group_size, scales_and_offsets)


@dataclass(frozen=True)
class CudaInt4Layout(_Int4Layout):
    """The tensor-core tiles of torch's CUDA kernel, eight rows to each. Only that kernel reads them."""

    def pack(self, codes: Tensor) -> Tensor:
        unsigned = _padded_unsigned(codes)
        inner_tiles = next(tiles for tiles in (8, 4, 2) if self.width % (16 * tiles) == 0)
        return torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], inner_tiles)

    def rows(self, data: Tensor, start: int, stop: int) -> Tensor:
        tiles = data[start // 8 : stop // 8]
        identity = torch.eye(self.width, dtype=torch.bfloat16, device=data.device)
        unit_scales = identity.new_tensor([1, 0]).repeat(self.width // 32, len(tiles) * 8, 1)
        return torch._weight_int4pack_mm(identity, tiles, 32, unit_scales).T.to(torch.int8).contiguous()

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        return self.rows(data, 0, len(data) * 8)[rows]

    def kernel_suits(self, inputs: Tensor) -> bool:
        return inputs.dtype == torch.bfloat16

    def matmul(self, inputs: Tensor, data: Tensor, scales_and_offsets: Tensor) -> Tensor:
        return torch.ops.aten._weight_int4pack_mm(inputs, data, self.kernel_group_size, scales_and_offsets)


def choose_layout(
    grid: Grid, width: int, device: torch.device, dtype: torch.dtype, looked_up: bool, may_widen: bool
) -> PlainLayout:
    """The layout with a kernel for this case, if any.

    `looked_up` says that an embedding reads rows, and `may_widen` that narrower codes may take four bits.
    """
    plain = PlainLayout(grid, width)
    if Int8Layout.takes(grid, width):
        return Int8Layout(grid, width)
    if not _Int4Layout.takes(grid, width) or (grid.bits < 4 and not may_widen):
        return plain
    if device.type == "cpu" and (block_rows := _cpu_block_rows()):
        return CpuInt4Layout(grid, width, block_rows)
    has_cuda_kernel = device.type == "cuda" and torch.version.hip is None
    if has_cuda_kernel and dtype == fastest_dtype(device) == torch.bfloat16 and not looked_up:
        return CudaInt4Layout(grid, width)
    return plain


def _cpu_kernel_suits(inputs: Tensor) -> bool:
    tokens = inputs.shape[0]
    if tokens == 1 or inputs.dtype != torch.bfloat16:  # only the bf16 kernels are vectorised
        return tokens == 1
    return tokens <= (16 if fastest_dtype(inputs.device) == torch.bfloat16 else 32)


@cache
def _cpu_block_rows() -> int | None:
    """The block depends on the instruction set and is undocumented, so a round trip finds it."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-8, 8, (2 * ROW_TILE, 32), dtype=torch.int8, generator=generator, device="cpu")
    for block_rows in (32, 64):
        layout = CpuInt4Layout(IntegerGrid(4, 32), 32, block_rows)
        if torch.equal(layout.rows(layout.pack(codes), 0, len(codes)), codes):
            return block_rows
    return None


def _padded_unsigned(codes: Tensor) -> Tensor:
    return pad(codes + 8, (0, 0, 0, -len(codes) % ROW_TILE)).to(torch.uint8).contiguous()
