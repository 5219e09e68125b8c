"""Estimates the KL that each layer would add at each bit width.

To second order it is the rounding error, weighted by how strongly each output moves the model's predictions
(the Fisher information) and by the part of each input that compensated rounding cannot make up for.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.batches import Batch
from hf_qat.calibration.loose import gather_hessians
from hf_qat.calibration.rounding import uncompensated_variance
from hf_qat.grid.quantize import fake_quantize
from hf_qat.grid.scales import search_grid
from hf_qat.grid.scheme import BIT_WIDTHS
from hf_qat.kernels.device import computing_in
from hf_qat.layers.trainable import TrainableLayer, trainable_layers, unquantized
from hf_qat.log import progress

_SAMPLED_ROWS = 256


@torch.no_grad()
def harm_by_bits(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> dict[TrainableLayer, dict[int, float]]:
    """For projections of a model that gives logits. The figures share one unknown factor."""
    harm = {}
    with unquantized(trainable_layers(model).values()):
        fisher = _output_fisher(model, layers, batches)
        for layer, hessian in gather_hessians(model, layers, batches):
            with computing_in(torch.float32, model.device):
                harm[layer] = _harm(layer, fisher[layer], hessian)
    return harm


def _harm(layer: TrainableLayer, fisher: Tensor, hessian: Tensor | None) -> dict[int, float]:
    if hessian is None:
        return dict.fromkeys(BIT_WIDTHS, 0.0)
    variance, stride = uncompensated_variance(hessian), max(1, len(fisher) // _SAMPLED_ROWS)
    # A row's error grows with its size, so a sample of rows gives the share that is lost.
    at_stake = fisher * (layer.matrix.square() @ variance)
    rows = layer.matrix[::stride]
    harm = {}
    for bits in BIT_WIDTHS:
        scheme = replace(layer.scheme, bits=bits)
        error = fake_quantize(rows, *search_grid(rows, variance, scheme), scheme) - rows
        share = (error.square() @ variance / (rows.square() @ variance)).nan_to_num(0).mean()
        harm[bits] = float(share * at_stake.sum())
    return harm


def _output_fisher(
    model: PreTrainedModel, layers: Sequence[TrainableLayer], batches: Sequence[Batch]
) -> dict[TrainableLayer, Tensor]:
    """Each output's squared gradients, under labels drawn from the model itself."""
    sums = {layer: layer.matrix.new_zeros(len(layer.matrix)) for layer in layers}
    generator = torch.Generator(model.device).manual_seed(0)
    anchor = torch.zeros((), device=model.device, requires_grad=True)

    def add(layer: TrainableLayer, gradient: Tensor) -> None:
        squares = gradient.float().flatten(0, -2).square()
        # A few tokens, such as a row's first, have huge gradients. Calibration takes special care of those.
        by_token = squares.sum(-1)
        sums[layer] += (by_token.quantile(0.99) / by_token).nan_to_num(0).clamp_max(1).float() @ squares

    def watch(layer: nn.Module, args: object, output: Tensor) -> Tensor:
        output = output + anchor.to(output.device)
        output.register_hook(partial(add, layer))
        return output

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch))
        for batch in progress(batches, "Measuring sensitivity", "batch"):
            logits = model(**batch.inputs).logits.flatten(0, -2).float()
            labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
            torch.autograd.grad(nn.functional.cross_entropy(logits, labels, reduction="sum"), anchor)
    return sums
