"""Watches the grid during training, and puts its figures in Trainer's logs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_qat.grids.grid import Grid
from hf_qat.grids.latent import LatentState
from hf_qat.grids.quantize import dequantize, grouped, positions, quantize
from hf_qat.integrations.transformers.call_stack import running_handler
from hf_qat.layers.base import find_layers
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger
from hf_qat.training.sampling import sampled_rows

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
        samples = self._samples()
        self._first = self._previous = [sample.codes for sample in samples]
        self._clipped_at_first = [_figures(sample)["clipped_share"].cpu() for sample in samples]
        self._steps = 0
        self._warned: set[str] = set()

    def measure(self, steps: int = 1) -> dict[str, float]:
        """Means over the layers. `steps` is the number of updates since the last call."""
        samples = self._samples()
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
        means = {
            "snr_db": snr.mean(),
            "lowest_snr_db": snr.min(),
            **{k: v.mean() for k, v in figures.items()},
        }
        return {f"qat/{key}": float(value) for key, value in means.items()}

    def _samples(self) -> list["_Sample"]:
        return list(_samples(self._layers, _WEIGHTS_PER_LAYER))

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
    """Adds the monitor's figures to the first and last logs of the loss, and to others as time allows."""

    @property
    def seconds(self) -> float:
        """The time that it has taken since training began."""
        return self._feed.seconds

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        self._feed = _Feed()
        _rearrange_callbacks(lambda others: [self._feed, *others])

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        self._feed.start(context["model"], state.global_step)  # by now it is calibrated or resumed

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        _rearrange_callbacks(lambda others: others)
        self._feed.monitor = None


class _Feed(TrainerCallback):
    """Stands first among the callbacks, so that it has added to the logs before the others read them."""

    def __init__(self) -> None:
        self.monitor: Monitor | None = None
        self.seconds = 0.0

    def start(self, model: nn.Module, step: int) -> None:
        if self.monitor is None:
            self._began, self._step, self._cost = time.perf_counter(), step, 0.0
            self._is_sharded = any(hasattr(parameter, "full_tensor") for parameter in model.parameters())
            self.monitor = Monitor(model)
            self.seconds = time.perf_counter() - self._began

    def on_log(
        self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **context: Any
    ) -> None:
        if self.monitor is None or "loss" not in logs or not self._is_due(state):
            return
        began = time.perf_counter()
        figures = self.monitor.measure(state.global_step - self._step)
        logs.update(figures)
        if state.log_history and state.log_history[-1].get("step") == state.global_step:
            state.log_history[-1].update(figures)  # Trainer has made its copy already
        self._step, self._cost = state.global_step, time.perf_counter() - began
        self.seconds += self._cost

    def _is_due(self, state: TrainerState) -> bool:
        affordable = self.seconds + self._cost <= _SHARE_OF_TIME * (time.perf_counter() - self._began)
        due = [affordable or not self._cost or state.global_step + state.logging_steps > state.max_steps]
        if self._is_sharded:  # the ranks read the weights together, and their clocks differ
            torch.distributed.broadcast_object_list(due, src=0)
        return due[0]


def _rearrange_callbacks(arrange: Callable[[list[TrainerCallback]], list[TrainerCallback]]) -> None:
    if (handler := running_handler()) is not None:
        # A new list, because the handler is going through the old one.
        handler.callbacks = arrange([each for each in handler.callbacks if not isinstance(each, _Feed)])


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
    return {
        "error": (noise / signal).where(signal != 0, 0),
        "clipped_share": ((positions(state.weight, scales) - codes).abs_() > 0.501)
        .flatten(1)
        .float()
        .mean(-1),
        "code_use": torch.xlogy(shares, shares).sum(-1).neg().exp() / shares.shape[1],
        "on_one_code": shares.amax(-1).where(signal != 0, 0),
        "scale_drift": log_gain.abs().flatten(1).mean(-1).expm1(),
    }
