"""The change that undoes the errors in a layer's inputs (GPTAQ, Li et al. 2025; Qronos, Zhang et al. 2025).

Most of what the inputs lack is noise, which least squares would learn by heart, and each later layer would
inherit. So the data is summed in two halves, and the change keeps only what they agree on.
"""

import torch
from torch import Tensor

from hf_qat.calibration.products import rough_products
from hf_qat.calibration.statistics import InputStatistics, cholesky

_RIDGE = 0.015


def add_in_halves(halves: Tensor, inputs: Tensor, lacking: Tensor, turn: int) -> None:
    """Adds `inputs.T @ lacking` to `[2, in, out]`. Taking turns evens out the padding at a batch's end."""
    for half, parts in enumerate(zip(inputs.tensor_split(2), lacking.tensor_split(2), strict=True), turn):
        halves[half % 2] += rough_products(*parts)


def aiming_step(statistics: InputStatistics, halves: Tensor) -> Tensor:
    """The `[out, in]` change. It overwrites `halves`."""
    factor = cholesky(statistics.damped(_RIDGE, _RIDGE))
    total, noise = halves
    total.add_(noise)
    noise.mul_(-2).add_(total)
    for each in halves:
        each.copy_(torch.linalg.solve_triangular(factor, each, upper=False))
    sizes = noise.norm(dim=0).clamp_min(1e-3 * total.norm(dim=0))
    halves.div_(sizes).nan_to_num_(0, 0, 0)
    step = torch.linalg.solve_triangular(factor.T, _denoised(total, noise).mul_(sizes), upper=True)
    return step.T.nan_to_num_(0, 0, 0)


def _denoised(noisy: Tensor, noise: Tensor) -> Tensor:
    """A Wiener filter on the singular values of `noisy`, given another draw of the noise that is in it."""
    if len(noisy) < noisy.shape[1]:
        return _denoised(noisy.T, noise.T).T
    home = torch.device("cpu") if noisy.is_mps else noisy.device  # MPS has no kernel for eigenvalues
    powers, directions = torch.linalg.eigh((noisy.T @ noisy).to(home))
    kept = (1 - torch.linalg.eigvalsh((noise.T @ noise).to(home)) / powers).where(powers > 0, 0).clamp_(0, 1)
    directions, kept = directions.to(noisy), kept.to(noisy)
    return (noisy @ directions).mul_(kept) @ directions.T
