"""Channel scaling (AWQ, Lin et al. 2024; SmoothQuant, Xiao et al. 2023).

A layer's input channels are multiplied by factors in its weight and divided by them in the module that makes
them, which leaves the block's function as it is. Inputs that are large and hard to predict then get finer
steps, and outlying columns stop stretching their groups. Each pair of modules is first tried on the block,
so no architecture needs to be known.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.calibration.block import Block, BlockStatistics
from hf_qat.calibration.hessian import cholesky
from hf_qat.calibration.signs import gains_from_negating, is_lopsided
from hf_qat.integrations.peft.lora import InsideLora, peft_wrappers
from hf_qat.kernels.device import ambient_dtype, computing_in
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
        """A view of the module's weight with a row for each output."""
        if isinstance(self.module, TrainableLayer):
            return self.module.matrix
        return self.module.get_parameter("weight").detach().unsqueeze(-1)

    def tensors(self, group: list[TrainableLayer]) -> list[Tensor]:
        bias = self.module._parameters.get("bias")
        return [self.weight, *([] if bias is None else [bias.detach()]), *(layer.matrix for layer in group)]

    def rescale(self, group: list[TrainableLayer], factors: Tensor) -> None:
        self.weight.add_(self.offset).div_(factors.unsqueeze(-1)).sub_(self.offset)
        if (bias := self.module._parameters.get("bias")) is not None:
            bias.div_(factors)
        for layer in group:
            layer.matrix.mul_(factors[self.channels])

    def factors(self, by_input: Tensor) -> Tensor:
        """Each output's factor: the geometric mean over the inputs that it feeds, or 1 if it feeds none."""
        logarithms = by_input.new_zeros(len(self.weight))
        return logarithms.scatter_reduce_(0, self.channels, by_input.log(), "mean", include_self=False).exp()


def scale_channels(block: Block) -> None:
    """Scales the inputs of each group of layers that has a source which can undo it exactly."""
    if not block.may_scale_channels:
        return
    statistics, device = block.statistics, block.metric.device
    # In fp16, even a power of two changes how small weights are rounded.
    dtype = torch.bfloat16 if ambient_dtype(device) == torch.bfloat16 else torch.float32
    with unquantized(block.layers), computing_in(dtype, device):
        expected, input_costs = block.original.run(0), _input_costs(statistics)
        for group in statistics.groups:
            smooths = all(layer.scheme.activations for layer in group)
            # At 8 bits, rounding the changed norm to the file's dtype would cost as much as scaling gains.
            is_fine = all(layer.grid.bits == 8 for layer in group)
            if (is_fine and not smooths) or not statistics.fishers.keys() >= set(group):
                continue
            source = next((s for s in _sources(block, group) if _is_exact(block, group, s, expected)), None)
            if source is None:
                continue
            may_negate = any(is_lopsided(layer.scheme) for layer in group) and _is_exact(
                block, group, source, expected, negating=True
            )
            factors = source.factors((_smoothquant_factors if smooths else _awq_factors)(group, statistics))
            _rescale(source, group, factors, statistics, input_costs)
            if may_negate:
                _rescale(
                    source,
                    group,
                    _wanted_signs(source, group, statistics, input_costs),
                    statistics,
                    input_costs,
                )
                statistics.negated.update(group)
            expected = block.original.run(0)


def _input_costs(statistics: BlockStatistics) -> dict[TrainableLayer, Tensor]:
    """The squares of each layer's inputs, with the few huge ones capped."""
    costs: dict[TrainableLayer, Tensor] = {}
    for group in statistics.groups:
        if group[0] in statistics.hessians:
            squares = statistics.hessians[group[0]].diagonal()
            costs |= dict.fromkeys(group, squares.clamp_max(squares.quantile(0.98)))
    return costs


def _rescale(
    source: _Source,
    group: list[TrainableLayer],
    factors: Tensor,
    statistics: BlockStatistics,
    input_costs: dict[TrainableLayer, Tensor],
) -> None:
    """Applies the factors to the weights, and keeps the statistics and the layers' records true to them."""
    source.rescale(group, factors)
    for layer in group:
        note_scaling(layer, columns=factors[source.channels])
    if isinstance(source.module, TrainableLayer):
        note_scaling(source.module, rows=1 / factors)
    input_costs |= dict.fromkeys(group, input_costs[group[0]] / factors[source.channels].square())
    if isinstance(source.module, TrainableLayer) and source.module in statistics.fishers:
        statistics.fishers[source.module].mul_(factors).mul_(factors.unsqueeze(-1))


def _wanted_signs(
    source: _Source,
    group: list[TrainableLayer],
    statistics: BlockStatistics,
    input_costs: dict[TrainableLayer, Tensor],
) -> Tensor:
    """-1 for each of the source's outputs whose weights would lose less to clipping if negated, else 1."""

    def gains(layer: TrainableLayer) -> Tensor:
        return gains_from_negating(layer, statistics.fishers[layer].diagonal(), input_costs[layer])

    by_input = torch.stack([gains(layer).sum(0) for layer in group]).sum(0)
    by_output = by_input.new_zeros(len(source.weight)).index_add_(0, source.channels, by_input)
    if isinstance(source.module, TrainableLayer) and source.module in statistics.fishers:
        fed = source.channels.unique()  # a fused layer has other outputs too
        by_output[fed] += gains(source.module).sum(1)[fed]
    return torch.where(by_output > 0, -1.0, 1.0)


def _awq_factors(group: list[TrainableLayer], statistics: BlockStatistics) -> Tensor:
    """Larger for an input that the others cannot predict, and smaller for one whose weights are large."""
    hessian = statistics.hessians.pop(group[0])
    with computing_in(torch.float32, hessian.device):
        diagonal = hessian.diagonal()
        diagonal.add_(0.01 * (diagonal + diagonal.median()))
        # The inverse's diagonal, from the inverse of the factor, which takes the place of the Hessian.
        factor = cholesky(hessian)
        identity = nn.init.eye_(hessian).T
        torch.linalg.solve_triangular(factor, identity, upper=False, out=identity)
        unpredictable = 1 / identity.square_().sum(0)
        column_sizes = sum(statistics.fishers[layer].diagonal() @ layer.matrix.square() for layer in group)
        factors = (unpredictable / column_sizes) ** _STRENGTH
        return (factors / factors.median()).nan_to_num(1, 1).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _smoothquant_factors(group: list[TrainableLayer], statistics: BlockStatistics) -> Tensor:
    """Shares each input's range between the activations and the weights."""
    peaks = statistics.peaks[group[0]]
    columns = sum(layer.matrix.square().mean(0) for layer in group) ** 0.5
    # The coarser the weights, the less of the range they can take.
    factors = (peaks / columns) ** (0.5 if group[0].grid.bits == 8 else 0.3)
    return (factors / factors.median()).nan_to_num(1, 1).clamp(1 / _LARGEST_FACTOR, 4 * _LARGEST_FACTOR)


def channel_maps(outputs: int, inputs: int, head_widths: Iterable[int]) -> Iterator[Tensor]:
    """The ways in which one layer may feed another: for each input, the output that it comes from."""
    if outputs >= inputs:  # a fused layer has its values, or its up projection, last
        yield torch.arange(outputs - inputs, outputs)
    for width in head_widths:  # grouped-query attention repeats each head of values
        if inputs > outputs and inputs % outputs == 0 == outputs % width:
            yield torch.arange(outputs).view(-1, width).repeat_interleave(inputs // outputs, 0).flatten()


def head_widths(modules: Iterable[nn.Module]) -> set[int]:
    return {vars(module).get("head_dim") or 0 for module in modules} - {0}


def _sources(block: Block, group: list[TrainableLayer]) -> Iterator[_Source]:
    """The block's layers and norms whose shapes let them be the source of the group's inputs."""
    inputs, device = group[0].matrix.shape[1], group[0].matrix.device
    widths = head_widths(block.dense_modules)
    # PEFT keeps a copy of such a module for each adapter, and only the one in use would be scaled.
    wrappers = [each for each in peft_wrappers(block.module).values() if not isinstance(each, InsideLora)]
    copied = {part for wrapper in wrappers for part in wrapper.modules()}
    for module in (module for module in block.dense_modules if module not in copied):
        if isinstance(module, TrainableLayer) and module not in group:
            yield from (
                _Source(module, each.to(device)) for each in channel_maps(len(module.matrix), inputs, widths)
            )
        elif (weight := module._parameters.get("weight")) is not None and weight.shape == (inputs,):
            yield from (_Source(module, torch.arange(inputs, device=device), offset) for offset in (0, 1))


def _is_exact(
    block: Block, group: list[TrainableLayer], source: _Source, expected: Tensor, negating: bool = False
) -> bool:
    """Whether the block still gives `expected` with trial factors. The weights are then put back."""
    tensors = source.tensors(group)
    saved = [tensor.clone() for tensor in tensors]
    # Powers of two change no rounding, unless an offset is added to them.
    trial = torch.ones(len(source.weight), device=source.channels.device)
    trial[source.channels] = torch.where(source.channels % 3 == 0, -4.0 if negating else 4.0, 0.25)
    try:
        source.rescale(group, trial)
        actual = block.original.run(0)
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)
    change = (expected.float() - block.original.inputs[0]).norm(dim=-1)
    error = (actual.float() - expected).norm(dim=-1)
    is_same = error <= (0.03 if source.offset else 1e-5) * change
    return all(ranks.gathered(bool(is_same.float().mean() > 0.99)))
