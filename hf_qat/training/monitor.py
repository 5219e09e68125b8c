"""Watches the grid during training, and puts its figures in Trainer's logs."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState

from hf_qat import ranks
from hf_qat.grids.grid import Grid
from hf_qat.grids.latent import LatentState
from hf_qat.grids.quantize import dequantize, grouped, positions, quantize
from hf_qat.layers.base import find_layers, oriented
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.shards import whole
from hf_qat.layers.states import due_calibration
from hf_qat.layers.trainable import STATE, TrainableLayer
from hf_qat.log import logger

_WEIGHTS_PER_LAYER = 4096
_WEIGHTS_PER_LAYER_FOR_REPORT = 65_536
_SHARE_OF_TIME = 0.004
_SMALLEST_ERROR = 1e-3
"""Weights that lie on their grid read as 60 dB, not as infinity."""
_STEPS_TO_MOVE = 200
_TOO_FAST = "lower the learning rate"
_TROUBLES = {
    "clipped_share": (0.1, "{value:.0%} of the weights of {name} have moved beyond its grid", _TOO_FAST),
    "flipping_share": (0.2, "{value:.0%} of the codes of {name} flip in each step", _TOO_FAST),
    "scale_drift": (0.5, "The scales of {name} have drifted by {value:.0%}", "lower scale_learning_rate"),
    "on_one_code": (
        0.9,
        "{value:.0%} of the weights of {name} share one code",
        "use more bits or smaller groups",
    ),
}


class Monitor:
    """Reads a fixed sample of each layer's rows. With sharded parameters, every rank must make each call."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = _own_layers(model)
        samples = list(_samples(self._layers, _WEIGHTS_PER_LAYER))
        self._first = self._previous = [sample.codes for sample in samples]
        self._clipped_at_first = [_figures(sample)["clipped_share"].cpu() for sample in samples]
        self._steps = 0
        self._warned: set[str] = set()

    def measure(self, steps: int = 1) -> dict[str, float]:
        """Means over the layers. `steps` is the number of updates since the last call."""
        samples = list(_samples(self._layers, _WEIGHTS_PER_LAYER))
        if not samples:
            return {}
        parts = [
            {
                **_figures(now),
                "flipping_share": now.unlike(before) / max(1, steps),
                "changed_share": now.unlike(first),
            }
            for now, before, first in zip(samples, self._previous, self._first, strict=True)
        ]
        self._previous, self._steps = [sample.codes for sample in samples], self._steps + steps
        table = torch.cat([torch.stack(list(part.values()), -1).cpu() for part in parts])
        figures = dict(zip(parts[0], table.T, strict=True))
        self._check([name for sample in samples for name in sample.names], dict(figures))
        del figures["on_one_code"]
        snr = -20 * figures.pop("error").clamp_min(_SMALLEST_ERROR).log10()
        figures = {"snr_db": snr, "lowest_snr_db": snr.min(), **figures}
        return {f"qat/{key}": float(values.mean()) for key, values in figures.items()}

    def _check(self, names: list[str], figures: dict[str, Tensor]) -> None:
        broken = ~(figures["error"] + figures["scale_drift"]).isfinite()
        if broken.any():
            name = names[int(broken.int().argmax())]
            self._warn("broken", f"{name} holds NaN or infinity: go back to a checkpoint and {_TOO_FAST}.")
            return
        # Calibration clips coarse grids on purpose, and any update crosses many edges of a fine one.
        is_coarse = torch.tensor([self._layers[name].grid.bits < 8 for name in names])
        figures["clipped_share"] = figures["clipped_share"] - torch.cat(self._clipped_at_first)
        figures["flipping_share"] = figures["flipping_share"] * is_coarse
        for key, (limit, symptom, fix) in _TROUBLES.items():
            value, index = figures[key].max(0)
            if value > limit:
                self._warn(key, f"{symptom.format(value=float(value), name=names[index])}: {fix}.")
        can_move = any(
            layer.latent.requires_grad or layer.lora_b is not None for layer in self._layers.values()
        )
        if can_move and self._steps >= _STEPS_TO_MOVE and not figures["changed_share"].any():
            self._warn(
                "still", f"No watched code has changed in {self._steps} steps: raise the learning rate."
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("%s", message)


def layer_errors(model: nn.Module) -> dict[str, float]:
    """For each layer, the size of its rounding error as a share of the size of its weights."""
    return {
        name: float(_figures(sample)["error"])
        for name, layer in _own_layers(model).items()
        for sample in _samples({name: layer}, _WEIGHTS_PER_LAYER_FOR_REPORT)
    }


class MonitorCallback(TrainerCallback):
    """Adds the monitor's figures to the first and last logs of the loss, and to others as time allows.

    It serves one run, and only the callbacks that come after it see the figures.
    """

    _monitor: Monitor | None = None
    seconds = 0.0
    """The time that it has taken since training began."""

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, model: nn.Module, **_: Any) -> None:
        if self._monitor is None and not due_calibration(model):  # by now it is calibrated or resumed
            self._began, self._step, self._cost = time.perf_counter(), state.global_step, 0.0
            self._is_sharded = any(hasattr(parameter, "full_tensor") for parameter in model.parameters())
            self._monitor = Monitor(model)
            self.seconds = time.perf_counter() - self._began

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._monitor is None or "loss" not in logs or not self._is_due(state):
            return
        began = time.perf_counter()
        figures = self._monitor.measure(state.global_step - self._step)
        logs.update(figures)
        if state.log_history and state.log_history[-1].get("step") == state.global_step:
            state.log_history[-1].update(figures)  # Trainer has made its copy already
        self._step, self._cost = state.global_step, time.perf_counter() - began
        self.seconds += self._cost

    def _is_due(self, state: TrainerState) -> bool:
        affordable = self.seconds + self._cost <= _SHARE_OF_TIME * (time.perf_counter() - self._began)
        is_due = affordable or not self._cost or state.global_step + state.logging_steps > state.max_steps
        # Ranks read sharded weights together, and their clocks differ.
        return ranks.gathered(is_due)[0] if self._is_sharded else is_due


def sampled_rows(layer: TrainableLayer, weights: int) -> LatentState:
    """Evenly spaced rows, with the low-rank update merged in. If they are sharded, all ranks must call it."""
    tensors = [layer.latent, *(getattr(layer, name) for name in STATE[1:])]
    base, *others, lora_a = [None if each is None else whole(each) for each in tensors]
    assert base is not None
    base = oriented(layer, base)
    count = min(len(base), max(4, weights // base.shape[1]))
    stride = len(base) // count
    chosen = slice(stride // 2, stride * count, stride)
    rows: list[Any] = [None if each is None else each[chosen].clone() for each in (base, *others)]
    state = LatentState._make([*rows, lora_a])
    return state._replace(weight=state.latent(layer.grid), lora_b=None, lora_a=None)


@dataclass(frozen=True)
class _Sample:
    """Rows of layers that are alike, stacked as `[layers, rows, ...]` so that they share each operation."""

    names: list[str]
    grid: Grid
    state: LatentState
    codes: Tensor

    def unlike(self, codes: Tensor) -> Tensor:
        return (self.codes != codes).flatten(1).float().mean(-1)


def _own_layers(model: nn.Module) -> dict[str, TrainableLayer]:
    """A tied pair counts once, and a layer of another pipeline stage not at all."""
    owners: dict[int, tuple[str, TrainableLayer]] = {}
    for name, layer in find_layers(model, TrainableLayer).items():
        if not (layer.latent.is_meta or is_placeholder(layer.latent)):
            owners.setdefault(id(layer.latent), (name, layer))
    return dict(owners.values())


def _samples(layers: dict[str, TrainableLayer], weights: int) -> Iterator[_Sample]:
    alike: dict[tuple[Any, ...], dict[str, LatentState]] = defaultdict(dict)
    for name, layer in layers.items():
        rows = sampled_rows(layer, weights)
        alike[layer.grid, rows.weight.shape, rows.weight.device][name] = rows
    for (grid, *_), members in alike.items():
        columns = zip(*members.values(), strict=True)
        state = LatentState._make(None if column[0] is None else torch.stack(column) for column in columns)
        yield _Sample(list(members), grid, state, quantize(state.weight, grid.rounding_scales(state.frozen)))


def _figures(sample: _Sample) -> dict[str, Tensor]:
    """The monitor's figures, each with an entry for every layer of the sample."""
    grid, state, codes = sample.grid, sample.state, sample.codes
    scales, log_gain = grid.rounding_scales(state.frozen), state.scale_log_gain
    log_gain = torch.zeros_like(state.base_scale) if log_gain is None else log_gain
    signal, noise = (
        (grouped(part, log_gain.shape[-1]).norm(dim=-1) * log_gain.exp()).flatten(1).norm(dim=-1)
        for part in (state.weight, state.weight - dequantize(codes, scales))
    )
    places = codes.flatten(1).long() - grid.levels.min_code
    shares = signal.new_zeros(len(places), grid.levels.max_code - grid.levels.min_code + 1)
    shares.scatter_add_(1, places, shares.new_ones(1).expand(places.shape)).div_(places.shape[1])
    is_clipped = (positions(state.weight, scales) - codes).abs_() > 0.501
    return {
        "error": (noise / signal).where(signal != 0, 0),
        "clipped_share": is_clipped.flatten(1).float().mean(-1),
        "code_use": torch.xlogy(shares, shares).sum(-1).neg().exp() / shares.shape[1],
        "on_one_code": shares.amax(-1).where(signal != 0, 0),
        "scale_drift": log_gain.abs().flatten(1).mean(-1).expm1(),
    }
