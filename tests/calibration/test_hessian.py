import pytest
import torch

from hf_qat.calibration.hessian import Gram


@pytest.mark.parametrize("autocast", [False, True])
def test_products_keep_fp32_precision(autocast):
    rows = torch.randn(512, 600, generator=torch.Generator().manual_seed(0)).bfloat16()
    gram = Gram(600, rows.device)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        for part in rows.split(256):
            gram.add(part)
            ours = gram.matrix()
    torch.testing.assert_close(ours, rows.float().T @ rows.float(), atol=1e-3, rtol=5e-5)
