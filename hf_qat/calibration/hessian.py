"""GPTQ's Hessian `X.T @ X` of a layer's inputs, summed in fp32 and made robust to massive activations."""

from typing import Any

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.kernels.device import ambient_dtype, fastest_dtype, in_full_precision
from hf_qat.kernels.products import add_matmul, takes_any_strides

_BAND = 256
_HEAVIEST_TOKEN = 32
"""The most that one token counts for in a Hessian, in squared norms of the median token."""
_HEAVIEST_ORDINARY_TOKEN = 4
"""The most that it counts for in the damping and in the errors of the residual stream."""
_TOKENS_OF_FULL_DAMPING = 32_768
_TOKENS_PER_INPUT = 4


class Gram:
    """The sum of `X.T @ X` over `[tokens, width]` tensors. One triangle is summed, in bands, with no copy.

    `rough` is quicker under bf16 autocast, and will do for a matrix that is damped a lot.
    """

    def __init__(self, width: int, device: torch.device, rough: bool = False) -> None:
        self.upper = torch.zeros(width, width, device=device)
        self._rough = rough
        size = _BAND if self.upper.is_cpu else 8 * _BAND
        self._bands = [slice(start, start + size) for start in range(0, width, size)]

    def add(self, vectors: Tensor) -> None:
        columns = transposed(vectors)
        with in_full_precision(vectors.device):
            for band in self._bands:
                total, later = self.upper[band, band.start :], columns[band.start :]
                add_product(total, columns[band], later.T, self._rough)

    def matrix(self) -> Tensor:
        """The whole sum, with the lower triangle filled in."""
        for band in self._bands:
            self.upper[band.stop :, band] = self.upper[band, band.stop :].T
        return self.upper


def add_to(sums: dict[Any, Gram], key: object, vectors: Tensor, rough: bool = False) -> None:
    if key not in sums:
        sums[key] = Gram(vectors.shape[-1], vectors.device, rough)
    sums[key].add(vectors)


def transposed(vectors: Tensor) -> Tensor:
    """`[width, tokens]` in the dtype of the products."""
    columns = vectors.to(product_dtype(vectors.device)).T
    return columns if takes_any_strides(columns) else columns.contiguous()


def add_product(total: Tensor, left: Tensor, right: Tensor, rough: bool = False) -> None:
    """Adds `left @ right` to an fp32 sum. Unless it is `rough`, a bf16 product is not rounded first."""
    if left.dtype == torch.float32:
        add_matmul(total, left, right)
    elif left.is_cuda:
        total += torch.mm(left, right, out_dtype=torch.float32)
    else:
        total += (rounded := left @ right)
        if not rough:  # the product was summed in fp32, so a second one recovers what rounding it lost
            total += torch.addmm(rounded, left, right, beta=-1)


def product_dtype(device: torch.device) -> torch.dtype:
    """Activations are multiplied in bf16 under its autocast, where that is the quicker, and else in fp32."""
    is_in_bf16 = ambient_dtype(device) == fastest_dtype(device) == torch.bfloat16
    return torch.bfloat16 if is_in_bf16 else torch.float32


class Hessian:
    """The running Hessian H of a layer's inputs: an error d in a row of its weight costs `d @ H @ d`."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._gram = Gram(width, device)
        self._ordinary_squares = torch.zeros(width, device=device)
        self.tokens = 0

    def add(self, inputs: Tensor, root_weights: Tensor) -> Tensor:
        """Takes `[tokens, width]` inputs and `[tokens]` weights. Returns the weights that it applied."""
        with in_full_precision(inputs.device):
            squares = inputs.to(torch.float32, copy=True).square_().mul_((root_weights > 0).unsqueeze(-1))
            norms = squares.sum(-1)
            median = _median(norms, root_weights)
            self._ordinary_squares += capping(norms, _HEAVIEST_ORDINARY_TOKEN * median) @ squares
            applied = (root_weights * capping(norms, _HEAVIEST_TOKEN * median).sqrt()).unsqueeze(-1)
        self._gram.add(inputs * applied.to(inputs.dtype))
        self.tokens += int(root_weights.count_nonzero())
        return applied

    def add_other_ranks(self) -> None:
        ranks.add_up([self._gram.upper, self._ordinary_squares])
        self.tokens = sum(ranks.gathered(self.tokens))

    @property
    def is_usable(self) -> bool:
        """False if no token came, all inputs were zero, or a sum overflowed."""
        return bool(self._ordinary_squares.mean() > 0 and self._gram.upper.sum().isfinite())

    def damped(self, shared: float = 0.02, own: float = 0.05) -> Tensor:
        """H plus shares of the inputs' mean square and of each one's own, which fade with more tokens."""
        hessian = self._gram.matrix().clone()
        fading = min(1, (_TOKENS_OF_FULL_DAMPING / self.tokens) ** 0.5)
        # With few tokens for each input, most of what the Hessian shows is chance.
        scarcity = max(1, _TOKENS_PER_INPUT * len(hessian) / self.tokens)
        extra = fading * scarcity * (shared * self._ordinary_squares.mean() + own * self._ordinary_squares)
        hessian.diagonal().mul_(1 + 1e-4).add_(extra)
        return hessian


def residual_weights(root_weights: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Token weights for errors in the residual stream, given a float block's input and output.

    Norms follow, so an error counts relative to its token's hidden state. Otherwise the errors of the tokens
    with massive activations would be all that least squares sees. The blocks that build or cancel such a
    state must get it right, so the smaller of the two states counts.
    """
    first, last = (each.flatten(0, -2).float().square().sum(-1) for each in (before, after))
    norms = torch.minimum(first.to(last.device), last)
    return root_weights * capping(norms, _HEAVIEST_ORDINARY_TOKEN * _median(norms, root_weights)).sqrt()


def cholesky(matrix: Tensor) -> Tensor:
    """The lower Cholesky factor. The matrix's diagonal is strengthened, in place, until one exists."""
    for extra in (0, 0.01, 0.1, 1):
        matrix.diagonal().mul_(1 + extra)
        factor, failure = torch.linalg.cholesky_ex(matrix.T)  # in the order of memory that LAPACK wants
        if not failure:
            return factor
    return torch.eye(len(matrix), device=matrix.device)


def capping(sizes: Tensor, limit: Tensor) -> Tensor:
    """The factors that shrink each size to at most `limit`."""
    return torch.where(sizes > limit, limit / sizes, 1)


def _median(norms: Tensor, root_weights: Tensor) -> Tensor:
    return norms.where(root_weights > 0, torch.nan).nanmedian()
