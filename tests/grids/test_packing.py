import pytest
import torch

from hf_qat.grids.packing import pack, unpack
from tests.tiny import assert_same


def pack_with_python_integers(row, bits):
    stream = sum((code + 2 ** (bits - 1)) << (bits * place) for place, code in enumerate(row))
    words = [(stream >> start) & 0xFFFFFFFF for start in range(0, len(row) * bits, 32)]
    return [word - 2**32 * (word >= 2**31) for word in words]


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("width", [1, 7, 32, 33, 100, 576])
def test_packing_is_a_dense_little_endian_stream_and_reversible(bits, width):
    generator = torch.Generator().manual_seed(width)
    codes = torch.randint(
        -(2 ** (bits - 1)), 2 ** (bits - 1), (5, width), dtype=torch.int8, generator=generator
    )
    packed = pack(codes, bits)
    assert packed.dtype == torch.int32
    assert packed.tolist() == [pack_with_python_integers(row, bits) for row in codes.tolist()]
    assert_same(unpack(packed, bits, width), codes)
