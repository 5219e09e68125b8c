"""The KL between two sets of logits together with its gradient, without a pass over memory for each step."""

import torch
from torch import Tensor

from hf_qat.kernels.compiling import run_fused

_FEWEST_FUSED_CLASSES = 4096


def kl_and_gradient(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """For `[tokens, classes]` logits: each token's KL in fp32, and its gradient in the student's dtype."""
    pays = student.shape[-1] >= _FEWEST_FUSED_CLASSES and not torch.compiler.is_compiling()
    return run_fused(_plain, student.detach(), teacher.detach()) if pays else _plain(student, teacher)


def _plain(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    actual, expected = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    probabilities = expected.exp()
    # A class that the teacher rules out adds nothing, though its gap is infinite.
    terms = expected.sub_(actual).mul_(probabilities).masked_fill_(probabilities == 0, 0)
    return terms.sum(-1), actual.exp_().sub_(probabilities).to(student.dtype)
