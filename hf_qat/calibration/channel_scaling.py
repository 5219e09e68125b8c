"""Channel scaling (AWQ, Lin et al. 2024; SmoothQuant, Xiao et al. 2023).

A layer's input channels are multiplied by factors in its weight and divided by them in the module that makes
them, which leaves the block's function as it is. Inputs that are large and hard to predict then get finer
steps, and outlying columns stop stretching their groups. Each pair of modules is first tried on the block,
so no architecture needs to be known.

A factor may also be -1. A symmetric grid has one level fewer above zero than below, so clipping lowers the
mean of every layer's weights. At 2 bits, layer after layer then amplifies hidden states whose entries share a
sign, until a token's runs away. With about half of the channels negated, the errors no longer line up with
that direction. Negating those whose large weights are positive also clips fewer.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.calibration.block import Block, dense_modules
from hf_qat.calibration.channel_factors import awq_factors, smoothquant_factors
from hf_qat.calibration.hooks import noting_calls
from hf_qat.grids.quantize import grouped
from hf_qat.integrations.peft.lora import QuantizedLoraMixin, peft_wrappers
from hf_qat.kernels.device import ambient_dtype, computing_in
from hf_qat.layers.channel_scales import note_scaling
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import TrainableLayer

_COSTLY_SIZE = {2: 1.0, 3: 1.8, 4: 1.5}
"""By bits, the size from which a weight's sign matters, in root mean squares of its group.

Above it, a positive weight is clipped or stretches the group's step. Finer grids lose too little to matter.
"""
_COST_OF_A_SHARED_ERROR = 100
"""In costs of an error in the median input."""


@dataclass(frozen=True)
class _Pair:
    """A group of layers, and a layer or norm whose outputs may be their inputs."""

    source: nn.Module
    group: list[TrainableLayer]
    channels: Tensor
    """For each input, the source's output that it comes from."""
    offset: float = 0
    """Gemma's norms multiply by 1 + weight."""

    @property
    def source_tensors(self) -> list[Tensor]:
        """The source's weight, viewed with a row for each output, and then any bias."""
        biases = [] if (bias := self.source._parameters.get("bias")) is None else [bias.detach()]
        if isinstance(self.source, TrainableLayer):
            return [self.source.matrix, *biases]
        return [self.source.get_parameter("weight").detach().unsqueeze(-1), *biases]

    def rescale(self, factors: Tensor) -> None:
        """Divides the source's outputs by `factors`, and multiplies the group's columns by them."""
        weight, *biases = self.source_tensors
        weight.add_(self.offset).div_(factors.unsqueeze(-1)).sub_(self.offset)
        for bias in biases:
            bias.div_(factors)
        for layer in self.group:
            layer.matrix.mul_(factors[self.channels])

    def by_output(self, by_input: Tensor, reduce: str) -> Tensor:
        """For each of the source's outputs, the "sum" or "mean" over the inputs that it feeds, or 0."""
        zeros = by_input.new_zeros(len(self.source_tensors[0]))
        return zeros.scatter_reduce_(0, self.channels, by_input, reduce, include_self=False)


def scale_channels(block: Block) -> None:
    """Scales the inputs of each group of layers that has a source which can undo it exactly."""
    if not block.may_scale_channels:
        return
    statistics, device = block.statistics, block.metric.device
    input_costs: dict[TrainableLayer, Tensor] = {}  # the inputs' squares, with the few huge ones capped
    for group in (group for group in block.groups if group[0] in statistics.hessians):
        squares = statistics.hessians[group[0]].diagonal()
        input_costs |= dict.fromkeys(group, squares.clamp_max(squares.quantile(0.98)))

    def apply(pair: _Pair, factors: Tensor) -> None:
        """Rescales the weights, and keeps the statistics and the layers' records true to them."""
        pair.rescale(factors)
        for layer in pair.group:
            note_scaling(layer, columns=factors[pair.channels])
            input_costs[layer] = input_costs[layer] / factors[pair.channels].square()
        if isinstance(pair.source, TrainableLayer):
            note_scaling(pair.source, rows=1 / factors)
            if pair.source in statistics.fishers:
                statistics.fishers[pair.source].mul_(factors).mul_(factors.unsqueeze(-1))

    # In fp16, even a power of two changes how small weights are rounded.
    dtype = torch.bfloat16 if ambient_dtype(device) == torch.bfloat16 else torch.float32
    with unquantized(block.layers), computing_in(dtype, device):
        with noting_calls(dense_modules(block.module)) as called:
            expected = block.original.run(0)
        found: list[tuple[_Pair, bool]] = []
        for group in block.groups:
            # At 8 bits, rounding the changed norm to the file's dtype would cost as much as scaling gains.
            is_fine = all(layer.grid.bits == 8 for layer in group)
            if (is_fine and not _rounds_inputs(group)) or not statistics.fishers.keys() >= set(group):
                continue
            # Nearly every pair that can be scaled can be negated too, and one trial then shows both.
            ways = (True, False) if any(map(_is_lopsided, group)) else (False,)
            trials = ((pair, negating) for negating in ways for pair in _pairs(block, group, called))
            found += islice((each for each in trials if _is_exact(block, each[0], expected, each[1])), 1)
        for pair, may_negate in found:
            factors_of = smoothquant_factors if _rounds_inputs(pair.group) else awq_factors
            apply(pair, pair.by_output(factors_of(pair.group, statistics).log(), "mean").exp())
            if may_negate:
                apply(pair, _signs(pair, statistics.fishers, input_costs))
                statistics.negated.update(pair.group)


def _rounds_inputs(group: list[TrainableLayer]) -> bool:
    return all(layer.scheme.activations for layer in group)


def _signs(
    pair: _Pair, fishers: Mapping[TrainableLayer, Tensor], input_costs: Mapping[TrainableLayer, Tensor]
) -> Tensor:
    """-1 for each of the source's outputs whose weights would lose less to clipping if negated, else 1."""

    def gains(layer: TrainableLayer) -> Tensor:
        """`[out, in]`: how much less each weight would lose with the other sign."""
        if not _is_lopsided(layer):
            return torch.zeros_like(layer.matrix)
        groups = grouped(layer.matrix, layer.grid.groups(layer.matrix.shape[1]))
        highest = _COSTLY_SIZE[layer.grid.bits] * groups.square().mean(-1, keepdim=True).sqrt()
        clipped = groups.abs().sub_(highest).clamp_min_(0).square_().copysign_(groups).flatten(-2)
        return clipped.mul_(fishers[layer].diagonal().unsqueeze(-1)).mul_(input_costs[layer])

    by_output = pair.by_output(torch.stack([gains(layer).sum(0) for layer in pair.group]).sum(0), "sum")
    if isinstance(pair.source, TrainableLayer) and pair.source in fishers:
        fed = pair.channels.unique()  # a fused layer has other outputs too
        by_output[fed] += gains(pair.source).sum(1)[fed]
    return torch.where(by_output > 0, -1.0, 1.0)


def against_shared_errors(hessian: Tensor, layers: Iterable[TrainableLayer]) -> Tensor:
    """For layers whose inputs could not be negated: makes GPTQ cancel each row's errors. Works in place."""
    if any(_is_lopsided(layer) and layer.grid.bits < 4 for layer in layers):
        hessian.add_(_COST_OF_A_SHARED_ERROR * hessian.diagonal().median() / len(hessian))
    return hessian


def _is_lopsided(layer: TrainableLayer) -> bool:
    return layer.grid.is_lopsided and layer.grid.bits in _COSTLY_SIZE


def channel_maps(outputs: int, inputs: int, head_widths: Iterable[int]) -> Iterator[Tensor]:
    """The ways in which one layer may feed another: for each input, the output that it comes from."""
    if outputs >= inputs:  # a fused layer has its values, or its up projection, last
        yield torch.arange(outputs - inputs, outputs)
    for width in head_widths:  # grouped-query attention repeats each head of values
        if inputs > outputs and inputs % outputs == 0 == outputs % width:
            yield torch.arange(outputs).view(-1, width).repeat_interleave(inputs // outputs, 0).flatten()


def head_widths(modules: Iterable[nn.Module]) -> set[int]:
    return {vars(module).get("head_dim") or 0 for module in modules} - {0}


def _pairs(block: Block, group: list[TrainableLayer], called: list[nn.Module]) -> Iterator[_Pair]:
    """The group with each layer and norm whose shape lets it be the source. The last to run comes first."""
    inputs, device = group[0].matrix.shape[1], group[0].matrix.device
    widths = head_widths(dense_modules(block.module))
    # PEFT keeps a copy of such a module for each adapter, and only the one in use would be scaled.
    wrappers = [
        each for each in peft_wrappers(block.module).values() if not isinstance(each, QuantizedLoraMixin)
    ]
    copied = {part for wrapper in wrappers for part in wrapper.modules()}
    place = called.index(group[0])
    for module in (each for each in [*called[:place][::-1], *called[place:]] if each not in copied):
        if isinstance(module, TrainableLayer) and module not in group:
            for channels in channel_maps(len(module.matrix), inputs, widths):
                yield _Pair(module, group, channels.to(device))
        elif (weight := module._parameters.get("weight")) is not None and weight.shape == (inputs,):
            for offset in 0, 1:
                yield _Pair(module, group, torch.arange(inputs, device=device), offset)


def _is_exact(block: Block, pair: _Pair, expected: Tensor, negating: bool = False) -> bool:
    """Whether the block still gives `expected` with trial factors. The weights are then put back."""
    tensors = [*pair.source_tensors, *(layer.matrix for layer in pair.group)]
    saved = [tensor.clone() for tensor in tensors]
    # Powers of two change no rounding, unless an offset is added to them.
    trial = torch.ones(len(tensors[0]), device=pair.channels.device)
    trial[pair.channels] = torch.where(pair.channels % 3 == 0, -4.0 if negating else 4.0, 0.25)
    try:
        pair.rescale(trial)
        actual = block.original.run(0)
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)
    change = (expected.float() - block.original.inputs[0].to(expected.device)).norm(dim=-1)
    error = (actual.float() - expected).norm(dim=-1)
    is_same = error <= (0.03 if pair.offset else 1e-5) * change
    return all(ranks.gathered(bool(is_same.float().mean() > 0.99)))
