import pytest
import torch

from hf_qat.grid.quantize import QuantizedWeight, quantize
from hf_qat.grid.scales import min_max_grid
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels.packed_weight import PackedWeight
from tests.tiny import assert_same

SCHEMES = [Scheme(4, 32), Scheme(4, 64, False), Scheme(4, -1), Scheme(4, 16), Scheme(3, 32), Scheme(8, -1)]


def quantized(scheme, device, rows=100):
    torch.manual_seed(0)
    weight = torch.randn(rows, 192) / 14
    scale, zero = min_max_grid(weight, scheme)
    return QuantizedWeight(quantize(weight, scale, zero, scheme), scale, zero, scheme).to(device)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)]
)
@pytest.mark.parametrize("tokens", [0, 1, 3, 200])
def test_product_matches_the_expanded_weight(scheme, dtype, tolerance, tokens, device):
    weight = quantized(scheme, device)
    inputs = torch.randn(1, tokens, 192, device=device).to(dtype)
    outputs = PackedWeight(weight, dtype, looked_up=False, may_widen=tokens != 3).matmul(inputs)
    assert outputs.dtype == dtype
    torch.testing.assert_close(
        outputs.float(), inputs.float() @ weight.dequantize().T, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme(8, 64, False)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_expanded_weight_is_rounded_only_once(scheme, dtype, device):
    weight = quantized(scheme, device)
    assert_same(PackedWeight(weight, dtype, looked_up=False).expanded(), weight.dequantize().to(dtype))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_codes_survive_lookup_and_moves(scheme, device):
    weight = quantized(scheme, torch.device("cpu"))
    packed = PackedWeight(weight, torch.bfloat16, looked_up=True).to(device).to(torch.float32)
    rows = torch.tensor([[0, 99, 31], [32, 64, 0]])
    assert_same(packed.lookup(rows.to(device)).cpu(), weight.dequantize()[rows])
    assert_same(packed.quantized().codes.cpu(), weight.codes)


@pytest.mark.parametrize(("scheme", "kernel"), [(Scheme(4, 64), 4), (Scheme(3, 64), 4), (Scheme(8, -1), 8)])
def test_decoding_runs_on_an_integer_kernel(scheme, kernel, device):
    packed = PackedWeight(quantized(scheme, device), torch.bfloat16, looked_up=False, may_widen=True)
    with torch.profiler.profile() as profile:
        packed.matmul(torch.ones(1, 192, dtype=torch.bfloat16, device=device))
    assert any(f"_weight_int{kernel}pack_mm" in event.name for event in profile.events())


def test_a_padding_row_cannot_be_looked_up():
    packed = PackedWeight(quantized(Scheme(4, 64), torch.device("cpu")), torch.float32, looked_up=True)
    with pytest.raises((IndexError, RuntimeError)):
        packed.lookup(torch.tensor([100]))
