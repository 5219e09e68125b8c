import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme
from hf_qat.kernels.packed_weight import PackedWeight
from tests.kernels.compiler import needs_compiler
from tests.tiny import assert_same, round_to_nearest

_INTEGERS = [(4, 32), (4, 64, False), (4, -1), (4, 16), (3, 32), (8, -1)]
SCHEMES = [Scheme(grid) for grid in (*(IntegerGrid(*fields) for fields in _INTEGERS), *NAMED_GRIDS.values())]


def quantized(scheme, device, rows=100):
    torch.manual_seed(0)
    width = 192 if scheme.grid.fits(192) else 256
    return round_to_nearest(torch.randn(rows, width) / 14, scheme).to(device)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)]
)
@pytest.mark.parametrize("tokens", [0, 1, 3, 200])
def test_product_matches_the_expanded_weight(scheme, dtype, tolerance, tokens, device):
    weight = quantized(scheme, device)
    inputs = torch.randn(1, tokens, weight.width, device=device).to(dtype)
    outputs = PackedWeight(weight, dtype, may_widen=tokens != 3).matmul(inputs)
    assert outputs.dtype == dtype
    torch.testing.assert_close(
        outputs.float(), inputs.float() @ weight.dequantize().T, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme(IntegerGrid(8, 64, False))], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_expanded_weight_is_rounded_only_once(scheme, dtype, device):
    weight = quantized(scheme, device)
    assert_same(PackedWeight(weight, dtype).expanded(), weight.dequantize().to(dtype))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_codes_survive_lookup_and_moves(scheme, device):
    weight = quantized(scheme, torch.device("cpu"))
    packed = PackedWeight(weight, torch.bfloat16).to(device).to(torch.float32)
    rows = torch.tensor([[0, 99, 31], [32, 64, 0]])
    assert_same(packed.lookup(rows.to(device)).cpu(), weight.dequantize()[rows])
    assert_same(packed.quantized().codes.cpu(), weight.codes)


@pytest.mark.parametrize(
    ("scheme", "kernel"),
    [(Scheme(IntegerGrid(4, 64)), 4), (Scheme(IntegerGrid(3, 64)), 4), (Scheme(IntegerGrid(8, -1)), 8)],
)
def test_decoding_runs_on_an_integer_kernel(scheme, kernel, device):
    packed = PackedWeight(quantized(scheme, device), torch.bfloat16, may_widen=True)
    with torch.profiler.profile() as profile:
        packed.matmul(torch.ones(1, 192, dtype=torch.bfloat16, device=device))
    assert any(f"_weight_int{kernel}pack_mm" in event.name for event in profile.events())


@pytest.mark.parametrize("row", [100, -1])
def test_a_row_outside_the_table_cannot_be_looked_up(row):
    packed = PackedWeight(quantized(Scheme(IntegerGrid(4, 64)), torch.device("cpu")), torch.float32)
    with pytest.raises((IndexError, RuntimeError)):
        packed.lookup(torch.tensor([row]))


@pytest.mark.slow
def test_the_int4_kernel_is_used_where_torch_has_no_avx_code():
    """As on ARM and Windows. torch reads the setting once, so it takes a new process."""
    script = (
        "import torch, tests.kernels.test_packed_weight as t\n"
        "scheme, cpu = t.SCHEMES[1], torch.device('cpu')\n"
        "t.test_decoding_runs_on_an_integer_kernel(scheme, 4, cpu)\n"
        "t.test_codes_survive_lookup_and_moves(scheme, cpu)\n"
        "for tokens in 1, 200:\n"
        "    t.test_product_matches_the_expanded_weight(scheme, torch.float32, 1e-5, tokens, cpu)"
    )
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)


@needs_compiler
@pytest.mark.parametrize(
    "grid",
    [
        IntegerGrid(3, 8, False),
        *map(NAMED_GRIDS.get, ["q2_k", "q5_k", "q6_k", "q8_0", "iq4_xs", "nvfp4", "mxfp4"]),
    ],
    ids=str,
)
def test_the_cpus_own_kernels_read_every_kind_of_grid(grid, monkeypatch):
    torch.manual_seed(0)
    width = 264 if grid.fits(264) else 512
    floats = torch.randn(250, width) * torch.logspace(-6, 0, 250).unsqueeze(-1)  # some scales are subnormal
    packed = PackedWeight(weight := round_to_nearest(floats, Scheme(grid)), torch.float32)
    monkeypatch.delattr(packed.layout.__class__, "floats")  # which the plain reference needs
    exact, tokens = weight.dequantize(), torch.randn(3, width)
    assert_same(packed.matmul(torch.eye(width)).T, exact)
    sizes = exact.norm(dim=-1).clamp_min(1e-5)
    torch.testing.assert_close(packed.matmul(tokens) / sizes, tokens @ exact.T / sizes, atol=1e-4, rtol=0)
