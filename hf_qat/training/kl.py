"""KL(teacher || student) and cross-entropy, fused with the head and chunked so full logits never exist."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hf_qat.evaluation.scoring import require_same_classes
from hf_qat.kernels.divergence import kl_and_gradient
from hf_qat.layers.head import Head

Term = Callable[[Tensor, slice], tuple[Tensor, Tensor]]
"""Maps a chunk's logits, and its slice of the tokens, to per-token losses and the logits' gradient."""


def kl_term(teacher: Tensor, teacher_head: Head) -> Term:
    teacher_head = teacher_head.for_softmax()

    def term(logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        expected = teacher_head.narrow_logits(teacher[chunk]).to(logits.device)
        require_same_classes(expected.shape[-1], logits.shape[-1])
        return kl_and_gradient(logits, expected)

    return term


def cross_entropy_term(targets: Tensor, smoothing: float) -> Term:
    def term(logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        logarithms = logits.log_softmax(-1, dtype=torch.float32)
        wanted = torch.arange(len(logits), device=logits.device), targets[chunk]
        losses = -logarithms[wanted]
        if smoothing:
            losses = losses.lerp(-logarithms.mean(-1), smoothing)
        gradient = logarithms.exp_()
        if smoothing:
            gradient -= smoothing / logits.shape[-1]
        gradient[wanted] -= 1 - smoothing
        return losses, gradient.to(logits.dtype)

    return term


def summed_loss(student: Tensor, head: Head, terms: Sequence[tuple[float, Term]]) -> Tensor:
    """Sums the weighted terms over `[tokens, width]` hidden states, with gradients for them and the head."""
    if not torch.is_grad_enabled():
        student, head = student.detach(), head.detached()
    return _ChunkedLoss.apply(student, head.weight, head.bias, head, terms)


class _ChunkedLoss(torch.autograd.Function):
    """Computes each chunk's gradients while its logits exist; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        terms: Sequence[tuple[float, Term]],
    ) -> Tensor:
        needed = zip((student, weight, bias), ctx.needs_input_grad, strict=False)
        grads = [
            torch.zeros_like(t, dtype=torch.float32) if t is not None and need else None for t, need in needed
        ]
        head = head.for_softmax()
        total = student.new_zeros((), dtype=torch.float32)
        size = head.tokens_per_chunk(student)
        for start in range(0, len(student), size):
            chunk = slice(start, start + size)
            logits = head.narrow_logits(student[chunk])
            gradients = []
            for share, term in terms:
                losses, gradient = term(logits, chunk)
                total += share * losses.sum()
                gradients.append(gradient if share == 1 else gradient.mul_(share))
            if any(grad is not None for grad in grads):
                _accumulate(reduce(Tensor.add_, gradients), logits, student, head, chunk, grads)
        ctx.grads = grads
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # they are scaled in place, since a head's is large
        return *(None if grad is None else grad.mul_(upstream) for grad in grads), None, None


def _accumulate(
    logit_grad: Tensor, logits: Tensor, student: Tensor, head: Head, chunk: slice, grads: list[Tensor | None]
) -> None:
    """Backpropagates the gradient of a chunk's logits through `Head.logits`, adding into `grads`."""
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
            by_class, hidden = logit_grad.to(head.weight).T, student[chunk].to(head.weight)
            for rows in head.row_slices():
                weight_grad[rows] += by_class[rows] @ hidden
