"""Sums of products of activations, made robust to the few tokens whose values are huge."""

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.products import Gram
from hf_qat.kernels.device import computing_in

_HEAVIEST_TOKEN = 32
_HEAVIEST_ORDINARY_TOKEN = 4
"""In squared norms of the median token."""
_TOKENS_OF_FULL_DAMPING = 32_768
_TOKENS_PER_INPUT = 4


class InputStatistics:
    """The products of a layer's inputs, which say what an error in its weight costs."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._hessian = Gram(width, device)
        self._ordinary_squares = torch.zeros(width, device=device)
        self._tokens = 0

    def add(self, inputs: Tensor, root_weights: Tensor) -> Tensor:
        """Takes `[tokens, width]` inputs and `[tokens]` weights. Returns the weights that it applied."""
        with computing_in(torch.float32, inputs.device):
            squares = inputs.to(torch.float32, copy=True).square_().mul_((root_weights > 0).unsqueeze(-1))
            norms = squares.sum(-1)
            median = _median(norms, root_weights)
            self._ordinary_squares += _capped_at(norms, _HEAVIEST_ORDINARY_TOKEN * median) @ squares
            applied = (root_weights * _capped_at(norms, _HEAVIEST_TOKEN * median).sqrt()).unsqueeze(-1)
        self._hessian.add(inputs * applied.to(inputs.dtype))
        self._tokens += int(root_weights.count_nonzero())
        return applied

    def add_other_ranks(self) -> None:
        ranks.add_up([self._hessian.upper, self._ordinary_squares])
        self._tokens = sum(ranks.gathered(self._tokens))

    @property
    def is_usable(self) -> bool:
        """Not if no token came, all inputs were zero, or something overflowed."""
        return bool(self._ordinary_squares.mean() > 0 and self._hessian.upper.sum().isfinite())

    def damped(self, shared: float = 0.02, own: float = 0.05) -> Tensor:
        """The Hessian plus shares of the mean square and of each input's own, which fade with more tokens."""
        hessian = self._hessian.matrix().clone()
        fading = min(1, (_TOKENS_OF_FULL_DAMPING / self._tokens) ** 0.5)
        # With few tokens for each input, most of what the Hessian shows is chance.
        scarcity = max(1, _TOKENS_PER_INPUT * len(hessian) / self._tokens)
        extra = fading * scarcity * (shared * self._ordinary_squares.mean() + own * self._ordinary_squares)
        hessian.diagonal().mul_(1 + 1e-4).add_(extra)
        return hessian


def discounted(root_weights: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Weights for errors in a block's output, given its float input and output.

    Norms follow, so an error counts relative to its token's hidden state. Otherwise the errors of the tokens
    with huge states would be all that least squares sees. The blocks that build or cancel such a state
    must get it right, so the smaller of the two counts.
    """
    norms = torch.minimum(*(each.flatten(0, -2).float().square().sum(-1) for each in (before, after)))
    return root_weights * _capped_at(norms, _HEAVIEST_ORDINARY_TOKEN * _median(norms, root_weights)).sqrt()


def trimmed(gradients: Tensor) -> Tensor:
    """As `[tokens, width]`, with the largest hundredth of the tokens shrunk to the size of the next."""
    rows = gradients.flatten(0, -2).float().nan_to_num(0, 0, 0)
    norms = rows.norm(dim=-1)
    return rows * _capped_at(norms, norms.quantile(0.99)).unsqueeze(-1)


def cholesky(matrix: Tensor) -> Tensor:
    """Strengthens the diagonal, in place, until the factor exists."""
    for extra in (0, 0.01, 0.1, 1):
        matrix.diagonal().mul_(1 + extra)
        factor, failure = torch.linalg.cholesky_ex(matrix.T)  # in the order of memory that LAPACK wants
        if not failure:
            return factor
    return torch.eye(len(matrix), device=matrix.device)


def _median(norms: Tensor, root_weights: Tensor) -> Tensor:
    return norms.where(root_weights > 0, torch.nan).nanmedian()


def _capped_at(sizes: Tensor, limit: Tensor) -> Tensor:
    return torch.where(sizes > limit, limit / sizes, 1)
