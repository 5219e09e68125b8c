"""KL(teacher || student), a few tokens at a time, so that full logits never exist."""

from typing import Any

import torch
from torch import Tensor

from hf_qat.evaluation.scoring import require_same_classes
from hf_qat.kernels.divergence import kl_and_gradient
from hf_qat.layers.head import Head


def summed_kl(student: Tensor, student_head: Head, teacher: Tensor, teacher_head: Head) -> Tensor:
    """The KL summed over `[tokens, width]` features, differentiable in the student's features and head."""
    if not torch.is_grad_enabled():
        student = student.detach()
        student_head = student_head.detached()
    weight, bias = student_head.weight, student_head.bias
    return _ChunkedKL.apply(student, weight, bias, student_head, teacher, teacher_head)


class _ChunkedKL(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        teacher: Tensor,
        teacher_head: Head,
    ) -> Tensor:
        needed = zip((student, weight, bias), ctx.needs_input_grad, strict=False)
        grads = [
            torch.zeros_like(t, dtype=torch.float32) if t is not None and need else None for t, need in needed
        ]
        head, teacher_head = head.for_softmax(), teacher_head.for_softmax()
        total = student.new_zeros((), dtype=torch.float32)
        size = head.tokens_per_chunk(student)
        for start in range(0, len(student), size):
            chunk = slice(start, start + size)
            logits = head.narrow_logits(student[chunk])
            expected = teacher_head.narrow_logits(teacher[chunk]).to(logits.device)
            require_same_classes(expected.shape[-1], logits.shape[-1])
            divergences, logit_grad = kl_and_gradient(logits, expected)
            total += divergences.sum()
            if any(grad is not None for grad in grads):
                _accumulate(logit_grad, logits, student, head, chunk, grads)
        ctx.grads = grads
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # they are scaled in place, since a head's is large
        return *(None if grad is None else grad.mul_(upstream) for grad in grads), None, None, None


def _accumulate(
    logit_grad: Tensor, logits: Tensor, student: Tensor, head: Head, chunk: slice, grads: list[Tensor | None]
) -> None:
    """Carries the gradient of a chunk's logits back through `Head.logits`."""
    student_grad, weight_grad, bias_grad = grads
    if head.softcap is not None:
        logit_grad.mul_(1 - (logits / head.softcap).square())
    if head.factor != 1:
        logit_grad.mul_(head.factor)
    if bias_grad is not None:
        bias_grad += logit_grad.sum(0, dtype=torch.float32)
    if student_grad is not None:
        student_grad[chunk] = logit_grad if head.weight is None else logit_grad.to(head.weight) @ head.weight
    if weight_grad is not None and head.weight is not None:
        if head.weight.dtype == torch.float32:
            weight_grad.addmm_(logit_grad.float().T, student[chunk].float())
        else:
            by_class, features = logit_grad.to(head.weight).T, student[chunk].to(head.weight)
            for rows in head.row_slices():
                weight_grad[rows] += by_class[rows] @ features
