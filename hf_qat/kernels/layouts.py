"""How packed codes lie in memory. Each of torch's INT4 kernels wants an order of its own."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_qat.grids.grid import Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.packing import pack, unpack
from hf_qat.kernels.device import fastest_dtype
from hf_qat.log import logger

KERNEL_GROUP_SIZES = (256, 128, 64, 32)
# Layouts pad a weight to a multiple of this many rows, and slices of rows start at one.
ROW_TILE = 64
_MOST_CUDA_TOKENS = 32
"""For more, the weight is expanded: torch's kernel is made for decoding. It has not been tuned on a GPU."""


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
        return inputs.is_cpu and _cpu_kernel_suits(inputs)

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
        return next((size for size in KERNEL_GROUP_SIZES if group_size % size == 0), 0)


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
class PortableInt4Layout(CpuInt4Layout):
    """Where torch has no AVX code, as on ARM and Windows, a byte holds two neighbouring rows."""

    def rows(self, data: Tensor, start: int, stop: int) -> Tensor:
        blocks = data[start:stop].view(torch.int8).view(-1, self.width, self.block_rows // 2).mT.contiguous()
        return torch.stack([blocks, blocks >> 4], 2).bitwise_and_(15).sub_(8).flatten(0, 2)

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        blocks = data.view(torch.int8).view(-1, self.width, self.block_rows // 2)
        pairs = blocks[rows // self.block_rows, :, rows % self.block_rows // 2]
        return (pairs >> (rows % 2 * 4).to(torch.int8).unsqueeze(-1)).bitwise_and_(15).sub_(8)

    def floats(self, data: Tensor, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return self.rows(data, start, stop).to(dtype)


@dataclass(frozen=True)
class CudaInt4Layout(_Int4Layout):
    """The tensor-core tiles of torch's CUDA kernel: `[out / 8, tiles along a row, 32 threads, words]`.

    Four threads hold a row. Of each run of 32 inputs, a thread's word has every fourth pair.
    """

    @property
    def inner_tiles(self) -> int:
        return next(tiles for tiles in (8, 4, 2) if self.width % (16 * tiles) == 0)

    def pack(self, codes: Tensor) -> Tensor:
        unsigned = _padded_unsigned(codes)
        return torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], self.inner_tiles)

    def rows(self, data: Tensor, start: int, stop: int) -> Tensor:
        return self.gather(data, torch.arange(start, min(stop, 8 * len(data)), device=data.device))

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        words = data.unflatten(2, (8, 4))[rows // 8, :, rows % 8].mT.contiguous()
        # [row, tile, word, thread, first or second of a pair, byte]
        halves = words.view(torch.int8).unflatten(-1, (4, 2, 2))
        codes = (
            torch.stack([halves, halves >> 4], -1).flatten(-2).movedim(-1, -3).reshape(len(rows), self.width)
        )
        return codes.bitwise_and_(15).sub_(8)

    def kernel_suits(self, inputs: Tensor) -> bool:
        return inputs.dtype == torch.bfloat16 and len(inputs) <= _MOST_CUDA_TOKENS

    def matmul(self, inputs: Tensor, data: Tensor, scales_and_offsets: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(inputs, data, self.kernel_group_size, scales_and_offsets)


def choose_layout(
    grid: Grid, width: int, device: torch.device, dtype: torch.dtype, may_widen: bool
) -> PlainLayout:
    """The layout with one of torch's kernels, if any. `may_widen` lets narrower codes take four bits."""
    plain = PlainLayout(grid, width)
    if Int8Layout.takes(grid, width):
        return Int8Layout(grid, width)
    if not _Int4Layout.takes(grid, width) or (grid.bits < 4 and not may_widen):
        return plain
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    has_kernel = device.type == "cpu" or (is_nvidia and dtype == fastest_dtype(device) == torch.bfloat16)
    found = _int4_layout(device) if has_kernel else None
    return plain if found is None else replace(found, grid=grid, width=width)


def _cpu_kernel_suits(inputs: Tensor) -> bool:
    tokens = inputs.shape[0]
    if tokens == 1 or inputs.dtype != torch.bfloat16:  # only the bf16 kernels are vectorised
        return tokens == 1
    return tokens <= (16 if fastest_dtype(inputs.device) == torch.bfloat16 else 32)


@cache
def _int4_layout(device: torch.device) -> PlainLayout | None:
    """torch's order is undocumented and depends on the instruction set, so a round trip finds it."""
    grid, width, generator = IntegerGrid(4, 32), 256, torch.Generator().manual_seed(0)
    codes = torch.randint(
        -8, 8, (2 * ROW_TILE, width), dtype=torch.int8, generator=generator, device="cpu"
    ).to(device)
    on_cpus = (kind(grid, width, rows) for kind in (CpuInt4Layout, PortableInt4Layout) for rows in (32, 64))
    for layout in on_cpus if device.type == "cpu" else [CudaInt4Layout(grid, width)]:
        if torch.equal(layout.rows(layout.pack(codes), 0, len(codes)), codes):
            return layout
    logger.warning("This torch orders INT4 codes in an unknown way, so its kernel is not used.")
    return None


def _padded_unsigned(codes: Tensor) -> Tensor:
    return pad(codes + 8, (0, 0, 0, -len(codes) % ROW_TILE)).to(torch.uint8).contiguous()
