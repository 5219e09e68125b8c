import pytest
import torch

from hf_qat.kernels.divergence import kl_and_gradient


@pytest.mark.parametrize("classes", [50, 5000])
def test_it_matches_torchs_own_kl(classes, device):
    torch.manual_seed(0)
    student, teacher = (3 * torch.randn(2, 9, classes, device=device)).bfloat16()
    teacher[:, 0] = -torch.inf
    leaf = student.float().requires_grad_()
    terms = torch.nn.functional.kl_div(leaf.log_softmax(-1), teacher.float().softmax(-1), reduction="none")
    divergences, gradient = kl_and_gradient(student, teacher)
    torch.testing.assert_close(divergences, terms.sum(-1), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient, torch.autograd.grad(terms.sum(), leaf)[0].bfloat16())
