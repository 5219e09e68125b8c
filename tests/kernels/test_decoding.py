"""`load_packed` decodes on the fast kernels whatever the source's dtype, and stays close to exact."""

import pytest
import torch

from benchmarks.gpu_check.stages.packed import KernelCalls
from hf_qat import load_packed
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.kernels.packed_weight import PackedWeight
from tests import tiny


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 4), (torch.float32, 8), (torch.float16, 4)])
@pytest.mark.parametrize("rows", [1, 12])
def test_every_layer_decodes_on_a_bf16_kernel_by_default(dtype, bits, rows, prepare, tmp_path):
    prepare("gpt2", dtype, bits=bits, embedding_bits=bits).save_pretrained(tmp_path)
    default, exact = load_packed(tmp_path), load_packed(tmp_path, dtype=torch.float32)
    tokens = tiny.tokens(rows, 1)
    with torch.no_grad(), KernelCalls("pack_mm") as kernels:
        assert default(tokens).logits.dtype == dtype
    assert kernels.dtypes == [torch.bfloat16] * 9
    assert tiny.kl(exact, default, tokens) < 1e-4


def test_prompts_and_a_named_dtype_stay_exact(prepare, tmp_path):
    model = prepare()
    model.save_pretrained(tmp_path)
    for options, tokens in ({}, tiny.tokens()), ({"dtype": torch.float32}, tiny.tokens(1, 1)):
        actual = tiny.logits(load_packed(tmp_path, **options), tokens)
        torch.testing.assert_close(actual, tiny.logits(model, tokens), atol=1e-5, rtol=0)


def test_logits_with_a_large_offset_keep_their_order(device):
    torch.manual_seed(0)
    scheme, weight, features = Scheme(IntegerGrid(8, -1)), torch.randn(2000, 64) / 2, torch.randn(3, 64)
    weight[:, 0], features[:, 0] = -2, 50
    head = tiny.round_to_nearest(weight, scheme)
    packed = PackedWeight(head.to(device), torch.float32)
    packed.decode_in_bf16(is_head=True)
    actual, expected = packed.matmul(features.to(device)).cpu(), features @ head.dequantize().T
    torch.testing.assert_close(actual.topk(50), expected.topk(50), atol=1e-4, rtol=0)
