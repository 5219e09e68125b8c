import pytest
import torch

from hf_qat.kernels import products


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN")
@pytest.mark.parametrize("batch", [(), (2,)])
def test_onednn_multiplies_in_fp32_whatever_the_order_in_memory(batch, monkeypatch):
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: True)
    torch.manual_seed(0)
    left, right = torch.randn(*batch, 300, 300), torch.randn(*batch, 300, 300)
    for first, second in (left, right), (left.mT, right.mT), (left[..., 5:, 9:], right[..., 9:, 7:]):
        assert products._suits_onednn(first, second)
        expected = (first.double() @ second.double()).float()
        torch.testing.assert_close(products.matmul(first, second), expected, atol=1e-4, rtol=0)
    assert products.matmul(left.requires_grad_(), right).requires_grad
