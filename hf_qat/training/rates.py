"""The learning rates of codes and scales. Defaults are set in steps of the grid, so they suit any model."""

import statistics
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.grids.quantize import grouped, positions
from hf_qat.layers.shards import whole
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.training.monitor import sampled_rows

CODE_RATES = {2: 5e-4, 3: 1e-3, 4: 5e-4, 5: 5e-4, 6: 5e-4, 8: 5e-4}
"""By bits: how far one update may move a latent weight.

Three bits leave more for training to mend than four. At two, a few wrong codes can ruin whole sequences.
"""
_EMBEDDING_RATE = 0.04
"""In typical entries of the embedding, over the grid's reach: finer grids leave less to make up for."""
_OUTERMOST_LEVEL_RATE = 4e-3
_STEPS_THAT_MOVE_CODES = 500
_LARGEST_BOOST = 16
_LEAST_SHARE = 1 / 64
_LARGEST_SHARE = 1 / 3
"""For the same fall in the loss, scales change what a model does on other text far more than weights do."""
_WEIGHTS_PER_LAYER = 65_536


def distillation_rate(model: nn.Module, at_least: float = 0) -> float:
    """The weights' learning rate. `at_least` is in steps of the grid, as CODE_RATES are."""
    layers = trainable_layers(model).values()
    rates = [max(CODE_RATES[each.grid.bits], at_least) * _typical_gap(each) for each in layers]
    return float(torch.stack([rate.cpu() for rate in rates]).median())


def scale_rate(layer: TrainableLayer) -> float:
    """Of the logarithms of a layer's scales, in distillation."""
    return _OUTERMOST_LEVEL_RATE / layer.grid.levels.reach


def own_embedding(model: PreTrainedModel) -> nn.Parameter | None:
    """The float input embedding, unless it is the head as well. Its gradient needs no matrix product."""
    table = model.get_input_embeddings()
    if (
        not isinstance(table, nn.Embedding)
        or isinstance(table, TrainableLayer)
        or model.all_tied_weights_keys
    ):
        return None
    return table.get_parameter("weight")


def embedding_rate(model: PreTrainedModel, pace: float = 1) -> float | None:
    """For an `own_embedding` that is not frozen. A row makes up for the errors that its token meets."""
    if (table := own_embedding(model)) is None or not table.requires_grad:
        return None
    reach = statistics.median(layer.grid.levels.reach for layer in trainable_layers(model).values())
    rows = table.detach()[:: max(1, table.numel() // _WEIGHTS_PER_LAYER)]
    return pace * _EMBEDDING_RATE / reach * float(rows.abs().median())


def give_own_rate(
    optimizer: torch.optim.Optimizer, parameter: nn.Parameter | None, rate: float | None
) -> None:
    """Moves a parameter into a group of its own, if the optimizer has it. No scheduler may exist yet."""
    for group in list(optimizer.param_groups) if rate is not None else ():
        if len(others := [each for each in group["params"] if each is not parameter]) < len(group["params"]):
            group["params"] = others
            optimizer.add_param_group({"params": [parameter], "lr": rate, "weight_decay": 0.0})


class ScaleRate:
    """Stretches each update of the scales to what a parameter group with their own rate would have got.

    A real group cannot be added once Trainer has built its scheduler, and would break resuming. Where the
    user has made one, the defaults leave it alone.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._layers = {gain: layer for layer in trainable_layers(model).values() for gain in layer.gains}
        self._peaks: dict[nn.Parameter, float] = {}
        self._in_shared_groups: list[nn.Parameter] = []
        self._ratios: dict[nn.Parameter, float] = {}
        groups = optimizer.param_groups
        peaks = [float(group.get("initial_lr", optimizer.defaults.get("lr")) or 0) for group in groups]
        for group, peak in zip(groups, peaks, strict=True):
            gains = [each for each in group["params"] if each in self._layers]
            self._peaks |= dict.fromkeys(gains, peak)
            if len(gains) < len(group["params"]) or len(set(peaks)) == 1:
                self._in_shared_groups += gains

    def set(self, rate: float) -> None:
        self._set(self._peaks, lambda layer, peak: rate)

    def suit_distillation(self, pace: float = 1) -> None:
        self._set(self._in_shared_groups, lambda layer, peak: pace * scale_rate(layer))

    def measure_share(self, steps: int) -> float:
        return scales_share(((self._layers[gain], peak) for gain, peak in self._peaks.items()), steps)

    def suit_fine_tuning(self, steps: int, share: float) -> None:
        self._set(self._in_shared_groups, lambda layer, peak: _fine_tuning_rate(layer, peak, steps, share))

    def before_step(self) -> None:
        self._before = {gain: gain.detach().clone() for gain in self._ratios}

    @torch.no_grad()
    def after_step(self) -> None:
        for gain, ratio in self._ratios.items():
            before = self._before.pop(gain)
            gain.sub_(before).mul_(ratio).add_(before)

    def _set(self, gains: Iterable[nn.Parameter], rate_of: Callable[[TrainableLayer, float], float]) -> None:
        """`rate_of` takes a gain's layer and the peak rate of the gain's parameter group."""
        for gain in gains:
            peak = self._peaks[gain]
            rate = rate_of(self._layers[gain], peak)
            if peak <= 0 < rate:
                raise QATError("The scales cannot learn at learning_rate=0: use a positive rate.")
            self._ratios[gain] = rate / peak if rate else 0.0


def scales_share(weight_rates: Iterable[tuple[TrainableLayer, float]], steps: int) -> float:
    """How much of a fine-tune's learning falls to the scales. All ranks must call it.

    Where latent weights lie evenly between the codes, the codes follow them on average, and learn what float
    weights would. Calibration may have left few within reach of an edge: the scales make up for those.
    """
    crossing = expected = 0.0
    for layer, rate in weight_rates:
        sample = sampled_rows(layer, _WEIGHTS_PER_LAYER)
        scales = layer.grid.rounding_scales(sample.frozen)._replace(zero=None)
        places = grouped(positions(sample.weight, scales), scales.step.shape[-1])
        to_edge, gaps = 0.5 - (places - places.round()).abs(), scales.step.abs() * scales.levels.spacing
        reach = (rate * steps / 2 / gaps.unsqueeze(-1)).clamp(1e-6, 0.5).expand_as(to_edge)
        expected += float(reach.sum())
        if layer.latent.requires_grad or (layer.lora_b is not None and layer.lora_b.requires_grad):
            crossing += float((1 - to_edge / reach).relu().sum())
    crossing, expected = map(sum, zip(*ranks.gathered((crossing, expected)), strict=True))  # pipeline stages
    return max(_LEAST_SHARE, _LARGEST_SHARE * (1 - crossing / expected)) if expected else _LEAST_SHARE


def _fine_tuning_rate(layer: TrainableLayer, weight_rate: float, steps: int, share: float) -> float:
    """Under Adam, one scale at `matching` lowers the loss as fast as its group's weights at `weight_rate`."""
    typical_weight = float(_typical_gap(layer)) * layer.grid.levels.reach / 3
    matching = weight_rate * (layer.latent.numel() / layer.base_scale.numel()) ** 0.5 / typical_weight
    boost = min(_LARGEST_BOOST, max(1, _STEPS_THAT_MOVE_CODES / max(1, steps)))
    return min(share * matching, boost * scale_rate(layer))


def _typical_gap(layer: TrainableLayer) -> Tensor:
    """The median gap between two levels, zero groups aside. If it is sharded, all ranks must call it."""
    sizes = layer.grid.scales(layer.params.map(whole)).step.abs()
    return sizes.where(sizes > 0, torch.nan).nanmedian().nan_to_num(2.0**-24) * layer.grid.levels.spacing
