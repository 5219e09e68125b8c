"""A linear layer whose weight is worked out from other tensors, and not kept for the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from hf_qat.kernels.device import computing_in

WEIGHTS_EXPANDED_AT_ONCE = 1 << 21
"""So few that a CPU still has them in its cache when they are used."""
_FEW_TOKENS = 16


def project(
    inputs: Tensor, make_weight: Callable[..., Tensor], state: Sequence[Tensor | None], bias: Tensor | None
) -> Tensor:
    """`linear(inputs, make_weight(*state), bias)`, all in the dtype of `inputs`."""
    if torch.compiler.is_compiling():  # the compiler chooses for itself what to keep
        return linear(inputs, make_weight(*state), bias)
    # With more dimensions the function would return a view, which a model could not change in place.
    outputs = _Projection.apply(inputs.reshape(-1, inputs.shape[-1]), bias, make_weight, *state)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def project_widening(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on a frozen weight that is held in another dtype than `inputs`."""
    if inputs.device.type != "cpu" or inputs.requires_grad:
        # A closure over `inputs` would keep them for as long as the graph, even under checkpointing.
        return project(inputs, partial(Tensor.to, dtype=inputs.dtype), [weight], bias)
    # fp16 widens quickly to fp32 alone, and for a few tokens a faster product would not repay a second cast.
    is_few = inputs[..., 0].numel() <= _FEW_TOKENS
    size, tokens = (
        (WEIGHTS_EXPANDED_AT_ONCE // 4, inputs.float()) if is_few else (WEIGHTS_EXPANDED_AT_ONCE, inputs)
    )
    with computing_in(torch.float32, inputs.device):
        parts = weight.split(max(1, size // weight.shape[1]))
        outputs = torch.cat([linear(tokens, part.float().to(tokens.dtype)) for part in parts], -1)
    outputs = outputs.to(inputs.dtype)
    return outputs if bias is None else outputs + bias


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        bias: Tensor | None,
        make_weight: Callable[..., Tensor],
        *state: Tensor | None,
    ) -> Tensor:
        ctx.make_weight = make_weight
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[3:]) else None, *state)
        return linear(inputs, make_weight(*state), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *state = ctx.saved_tensors
        needs_input, needs_bias, _, *needed = ctx.needs_input_grad
        state = [t.detach().requires_grad_() if need else t for t, need in zip(state, needed, strict=True)]
        rows = grad.reshape(-1, grad.shape[-1])
        with computing_in(torch.float32, grad.device):
            with torch.enable_grad():
                weight = ctx.make_weight(*state)
            input_grad = grad @ weight if needs_input else None
            state_grads: Iterator[Tensor] = iter(())
            if inputs is not None:
                inputs = inputs.reshape(-1, inputs.shape[-1])
                # In the weight's own order in memory.
                weight_grad = rows.T @ inputs if weight.is_contiguous() else (inputs.T @ rows).T
                learned = [tensor for tensor, need in zip(state, needed, strict=True) if need]
                state_grads = iter(torch.autograd.grad(weight, learned, weight_grad))
        bias_grad = rows.sum(0) if needs_bias else None
        return input_grad, bias_grad, None, *(next(state_grads) if need else None for need in needed)
