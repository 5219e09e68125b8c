"""Sums of products of activations, made robust to the few tokens whose values are huge."""

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.kernels.device import ambient_dtype, computing_in, fastest_dtype

_HEAVIEST_TOKEN = 2000
_HEAVIEST_ORDINARY_TOKEN = 4
"""In squared norms of the median token."""
_TOKENS_OF_FULL_DAMPING = 32_768
_SYMMETRIC_BAND = 256


class InputStatistics:
    """The products of a layer's inputs, which say what an error in its weight costs."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.hessian = torch.zeros(width, width, device=device)
        self._ordinary_squares = torch.zeros(width, device=device)
        self._tokens = 0

    def add(self, inputs: Tensor, root_weights: Tensor) -> Tensor:
        """Takes `[tokens, width]` inputs and `[tokens]` weights. Returns the weights that it applied."""
        with computing_in(torch.float32, inputs.device):
            squares = inputs.float().square() * (root_weights > 0).unsqueeze(-1)
            norms = squares.sum(-1)
            median = norms.where(root_weights > 0, torch.nan).nanmedian()
            self._ordinary_squares += _capped_at(norms, _HEAVIEST_ORDINARY_TOKEN * median) @ squares
            applied = (root_weights * _capped_at(norms, _HEAVIEST_TOKEN * median).sqrt()).unsqueeze(-1)
        rows = inputs * applied.to(inputs.dtype)
        self.hessian += products(rows, rows)
        self._tokens += int(root_weights.count_nonzero())
        return applied

    def add_other_ranks(self) -> None:
        ranks.add_up([self.hessian, self._ordinary_squares])
        self._tokens = sum(ranks.gathered(self._tokens))

    @property
    def is_usable(self) -> bool:
        """Not if no token came, all inputs were zero, or something overflowed."""
        return bool(self._ordinary_squares.mean() > 0 and self.hessian.sum().isfinite())

    def damped(self, shared: float = 0.02, own: float = 0.05) -> Tensor:
        """The Hessian plus shares of the mean square and of each input's own, which fade with more tokens."""
        fading = min(1, (_TOKENS_OF_FULL_DAMPING / self._tokens) ** 0.5)
        extra = fading * (shared * self._ordinary_squares.mean() + own * self._ordinary_squares)
        return plus_diagonal(self.hessian, extra + 1e-4 * self.hessian.diagonal())


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in fp32, for `[tokens, width]` activations that autocast would round anyway."""
    device = left.device
    in_bf16 = ambient_dtype(device) == fastest_dtype(device) == torch.bfloat16
    with computing_in(torch.float32, device):
        if not in_bf16:
            return _symmetric_products(left.float()) if left is right else left.float().T @ right.float()
        # A bf16 product is summed in fp32 and then rounded. A second one recovers what was rounded away.
        left, right = left.bfloat16().T.contiguous(), right.bfloat16()
        rounded = left @ right
        return torch.addmm(rounded, left, right, beta=-1).float().add_(rounded)


def rough_products(left: Tensor, right: Tensor) -> Tensor:
    """The same in less time, for results that are damped so much that bf16 will do."""
    if ambient_dtype(left.device) != torch.bfloat16:
        return products(left, right)
    return (left.bfloat16().T.contiguous() @ right.bfloat16()).float()


def trimmed(gradients: Tensor) -> Tensor:
    """As `[tokens, width]`, with the largest hundredth of the tokens shrunk to the size of the next."""
    rows = gradients.flatten(0, -2).float().nan_to_num(0, 0, 0)
    norms = rows.norm(dim=-1)
    return rows * _capped_at(norms, norms.quantile(0.99)).unsqueeze(-1)


def plus_diagonal(matrix: Tensor, extra: Tensor) -> Tensor:
    result = matrix.clone()
    result.diagonal().add_(extra)
    return result


def cholesky(matrix: Tensor) -> Tensor:
    """Strengthens the diagonal, in place, until the factor exists."""
    for extra in (0, 0.01, 0.1, 1):
        matrix.diagonal().mul_(1 + extra)
        factor, failure = torch.linalg.cholesky_ex(matrix)
        if not failure:
            return factor
    return torch.eye(len(matrix), device=matrix.device)


def _symmetric_products(rows: Tensor) -> Tensor:
    """Works out little more than one triangle."""
    width = rows.shape[1]
    result = rows.new_empty(width, width)
    for start in range(0, width, _SYMMETRIC_BAND):
        stop = start + _SYMMETRIC_BAND
        result[start:stop, start:] = band = rows[:, start:stop].T @ rows[:, start:]
        result[stop:, start:stop] = band[:, _SYMMETRIC_BAND:].T
    return result


def _capped_at(sizes: Tensor, limit: Tensor) -> Tensor:
    return torch.where(sizes > limit, limit / sizes, 1)
