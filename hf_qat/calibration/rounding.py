"""Rounding in which each input makes up for the errors of those before it (GPTQ, Frantar et al. 2023)."""

import torch
from torch import Tensor

from hf_qat.calibration.statistics import damped
from hf_qat.grid.quantize import nearest_level
from hf_qat.grid.scales import search_grid
from hf_qat.grid.scheme import Scheme
from hf_qat.layers.trainable import TrainableLayer

_COLUMNS_AT_ONCE = 64


def round_layer(layer: TrainableLayer, weight: Tensor, hessian: Tensor | None) -> None:
    """Puts `weight` on the layer's grid. Without the inputs' products, all inputs count alike."""
    hessian = None if hessian is None else damped(hessian)
    importance = weight.new_ones(weight.shape[1]) if hessian is None else hessian.diagonal()
    scale, zero = search_grid(weight, importance, layer.scheme)
    layer.set_grid(scale, zero)
    layer.calibrated = True
    if hessian is not None:
        layer.matrix.copy_(compensated(weight, hessian, scale, zero, layer.scheme))


def compensated(
    weight: Tensor, hessian: Tensor, scale: Tensor, zero: Tensor | None, scheme: Scheme
) -> Tensor:
    """Latent weights whose plain rounding is the compensated one. The most active inputs go first."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    feedback = _feedback(hessian[order][:, order])
    groups = (order // (weight.shape[1] // scale.shape[1])).tolist()
    scales, zeros = scale.T.contiguous(), None if zero is None else zero.T.contiguous()

    original = weight.T[order].contiguous()
    latent, errors = original.clone(), torch.empty_like(original)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, len(order))
        latent[start:stop].addmm_(feedback[:start, start:stop].T, errors[:start])
        for column, group in enumerate(groups[start:stop], start):
            wanted = latent[column].addmv_(errors[start:column].T, feedback[start:column, column])
            level = nearest_level(wanted, scales[group], None if zeros is None else zeros[group], scheme)
            torch.sub(original[column], level, out=errors[column])
    return latent[order.argsort()].T


def uncompensated_variance(hessian: Tensor) -> Tensor:
    """For each input, the part of its variance that the inputs rounded after it cannot stand in for."""
    order = hessian.diagonal().argsort(stable=True)
    factor = cholesky(damped(hessian)[order][:, order])
    return factor.diagonal().square()[order.argsort()] * hessian.diagonal().mean()


def _feedback(hessian: Tensor) -> Tensor:
    """The unit upper triangle U of hessian = U D U^T. Unlike the usual form, it needs no inverse."""
    factor = cholesky(hessian.flip(0, 1)).flip(0, 1)
    return factor / factor.diagonal()


def cholesky(hessian: Tensor) -> Tensor:
    """Strengthens the diagonal until the factor exists."""
    for extra in (0, 0.01, 0.1, 1):
        factor, failure = torch.linalg.cholesky_ex(hessian + (extra * hessian.diagonal()).diag())
        if not failure:
            return factor
    return hessian.diagonal().sqrt().diag()
