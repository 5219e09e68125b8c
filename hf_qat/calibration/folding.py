"""Scales a layer's inputs against the module that makes them, which leaves the block's function as it is.

Inputs that are large and hard to predict get finer steps, and outlying columns stop stretching their groups
(as in AWQ, Lin et al. 2024). Each fold is tried on the block first, so no architecture needs to be known.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.calibration.block import Block
from hf_qat.calibration.signs import gains_from_negating, is_lopsided
from hf_qat.calibration.statistics import cholesky
from hf_qat.calibration.survey import Survey
from hf_qat.kernels.device import ambient_dtype, computing_in
from hf_qat.layers.adapters import InsideLora, peft_wrappers
from hf_qat.layers.channel_scales import note_scaling
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import TrainableLayer

_STRENGTH = 0.15
_LARGEST_FACTOR = 16


@dataclass(frozen=True)
class _Source:
    """A module whose outputs may be a group's inputs."""

    module: nn.Module
    channels: Tensor
    """For each input, the output that it comes from."""
    offset: float = 0
    """Gemma's norms multiply by 1 + weight."""

    @property
    def weight(self) -> Tensor:
        """`[outputs, ...]`"""
        if isinstance(self.module, TrainableLayer):
            return self.module.matrix
        return self.module.get_parameter("weight").detach().unsqueeze(-1)

    def tensors(self, group: list[TrainableLayer]) -> list[Tensor]:
        bias = self.module._parameters.get("bias")
        return [self.weight, *([] if bias is None else [bias.detach()]), *(layer.matrix for layer in group)]

    def fold(self, group: list[TrainableLayer], factors: Tensor) -> None:
        self.weight.add_(self.offset).div_(factors.unsqueeze(-1)).sub_(self.offset)
        if (bias := self.module._parameters.get("bias")) is not None:
            bias.div_(factors)
        for layer in group:
            layer.matrix.mul_(factors[self.channels])

    def factors(self, by_input: Tensor) -> Tensor:
        """An output that feeds several inputs gets their geometric mean, and one that feeds none gets 1."""
        logarithms = by_input.new_zeros(len(self.weight))
        return logarithms.scatter_reduce_(0, self.channels, by_input.log(), "mean", include_self=False).exp()


def fold_block(block: Block, survey: Survey) -> None:
    # In fp16, even a power of two changes how small weights are rounded.
    device = block.metric.device
    dtype = torch.bfloat16 if ambient_dtype(device) == torch.bfloat16 else torch.float32
    with unquantized(block.layers), computing_in(dtype, device):
        expected, input_costs = block.original.run(0), _input_costs(survey)
        for group in survey.groups:
            smooths = all(layer.scheme.activations for layer in group)
            # At 8 bits, rounding the changed norm to the file's dtype would cost as much as the fold gains.
            is_fine = all(layer.scheme.bits == 8 for layer in group)
            if (is_fine and not smooths) or not survey.fishers.keys() >= set(group):
                continue
            source = next((s for s in _sources(block, group) if _is_exact(block, group, s, expected)), None)
            if source is None:
                continue
            may_negate = any(is_lopsided(layer.scheme) for layer in group) and _is_exact(
                block, group, source, expected, negating=True
            )
            factors = source.factors((_smoothing_factors if smooths else _wanted_factors)(group, survey))
            _fold(source, group, factors, survey, input_costs)
            if may_negate:
                _fold(source, group, _wanted_signs(source, group, survey, input_costs), survey, input_costs)
                survey.negated.update(group)
            expected = block.original.run(0)


def _input_costs(survey: Survey) -> dict[TrainableLayer, Tensor]:
    """The squares of each layer's inputs, with the few huge ones capped."""
    costs: dict[TrainableLayer, Tensor] = {}
    for group in survey.groups:
        if group[0] in survey.input_products:
            squares = survey.input_products[group[0]].diagonal()
            costs |= dict.fromkeys(group, squares.clamp_max(squares.quantile(0.98)))
    return costs


def _fold(
    source: _Source,
    group: list[TrainableLayer],
    factors: Tensor,
    survey: Survey,
    input_costs: dict[TrainableLayer, Tensor],
) -> None:
    """Keeps the statistics true to the weights."""
    source.fold(group, factors)
    for layer in group:
        note_scaling(layer, columns=factors[source.channels])
    if isinstance(source.module, TrainableLayer):
        note_scaling(source.module, rows=1 / factors)
    input_costs |= dict.fromkeys(group, input_costs[group[0]] / factors[source.channels].square())
    if isinstance(source.module, TrainableLayer) and source.module in survey.fishers:
        survey.fishers[source.module].mul_(factors).mul_(factors.unsqueeze(-1))


def _wanted_signs(
    source: _Source, group: list[TrainableLayer], survey: Survey, input_costs: dict[TrainableLayer, Tensor]
) -> Tensor:
    def gains(layer: TrainableLayer) -> Tensor:
        return gains_from_negating(layer, survey.fishers[layer].diagonal(), input_costs[layer])

    by_input = torch.stack([gains(layer).sum(0) for layer in group]).sum(0)
    by_output = by_input.new_zeros(len(source.weight)).index_add_(0, source.channels, by_input)
    if isinstance(source.module, TrainableLayer) and source.module in survey.fishers:
        fed = source.channels.unique()  # a fused layer has other outputs too
        by_output[fed] += gains(source.module).sum(1)[fed]
    return torch.where(by_output > 0, -1.0, 1.0)


def _wanted_factors(group: list[TrainableLayer], survey: Survey) -> Tensor:
    hessian = survey.input_products.pop(group[0])
    with computing_in(torch.float32, hessian.device):
        diagonal = hessian.diagonal()
        diagonal.add_(0.01 * (diagonal + diagonal.median()))
        # The inverse's diagonal, from the inverse of the factor, which takes the place of the Hessian.
        factor = cholesky(hessian)
        identity = nn.init.eye_(hessian).T
        torch.linalg.solve_triangular(factor, identity, upper=False, out=identity)
        unpredictable = 1 / identity.square_().sum(0)
        column_sizes = sum(survey.fishers[layer].diagonal() @ layer.matrix.square() for layer in group)
        factors = (unpredictable / column_sizes) ** _STRENGTH
        return (factors / factors.median()).nan_to_num(1, 1).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _smoothing_factors(group: list[TrainableLayer], survey: Survey) -> Tensor:
    """Shares each input's range between the activations and the weights (SmoothQuant, Xiao et al. 2023)."""
    peaks = survey.input_peaks[group[0]]
    columns = sum(layer.matrix.square().mean(0) for layer in group) ** 0.5
    # The coarser the weights, the less of the range they can take.
    factors = (peaks / columns) ** (0.5 if group[0].scheme.bits == 8 else 0.3)
    return (factors / factors.median()).nan_to_num(1, 1).clamp(1 / _LARGEST_FACTOR, 4 * _LARGEST_FACTOR)


def _sources(block: Block, group: list[TrainableLayer]) -> Iterator[_Source]:
    inputs = torch.arange(group[0].matrix.shape[1], device=group[0].matrix.device)
    head_widths = {vars(module).get("head_dim") or 0 for module in block.dense_modules} - {0}
    # PEFT keeps a copy of such a module for each adapter, and only the one in use would be scaled.
    wrappers = [each for each in peft_wrappers(block.module).values() if not isinstance(each, InsideLora)]
    copied = {part for wrapper in wrappers for part in wrapper.modules()}
    for module in (module for module in block.dense_modules if module not in copied):
        if isinstance(module, TrainableLayer) and module not in group:
            outputs = torch.arange(len(module.matrix), device=inputs.device)
            if len(outputs) >= len(inputs):  # a fused layer has its values, or its up projection, last
                yield _Source(module, outputs[-len(inputs) :])
            for width in head_widths:
                if len(inputs) > len(outputs) and len(inputs) % len(outputs) == 0 == len(outputs) % width:
                    heads = outputs.view(-1, width).repeat_interleave(len(inputs) // len(outputs), 0)
                    yield _Source(module, heads.flatten())
        elif (weight := module._parameters.get("weight")) is not None and weight.shape == inputs.shape:
            yield from (_Source(module, inputs, offset) for offset in (0, 1))


def _is_exact(
    block: Block, group: list[TrainableLayer], source: _Source, expected: Tensor, negating: bool = False
) -> bool:
    """Powers of two change no rounding, unless an offset is added to them."""
    tensors = source.tensors(group)
    saved = [tensor.clone() for tensor in tensors]
    trial = torch.ones(len(source.weight), device=source.channels.device)
    trial[source.channels] = torch.where(source.channels % 3 == 0, -4.0 if negating else 4.0, 0.25)
    try:
        source.fold(group, trial)
        actual = block.original.run(0)
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)
    change = (expected.float() - block.original.inputs[0]).norm(dim=-1)
    error = (actual.float() - expected).norm(dim=-1)
    is_same = error <= (0.03 if source.offset else 1e-5) * change
    return all(ranks.gathered(bool(is_same.float().mean() > 0.99)))
