"""Keeps activations that the passes of the GPTQ step would work out again.

This is for a CPU alone: a GPU computes them quicker than it would fetch them from the host.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from hf_qat.calibration.activation_cache import ActivationCache
from hf_qat.calibration.hooks import hidden_states, watching_inputs
from hf_qat.calibration.stacks import Replay
from hf_qat.layers.channel_scales import channel_scales
from hf_qat.layers.trainable import TrainableLayer

_FEWEST_BATCHES = 4


def pays_to_reuse(replay: Replay) -> bool:
    return len(replay.inputs) >= _FEWEST_BATCHES and replay.inputs[0].is_cpu


class RecordedInputs:
    """What some layers read in one pass over all batches. It stays true under channel scaling."""

    def __init__(self, layers: Iterable[TrainableLayer], replay: Replay) -> None:
        self._factors = {layer: channel_scales(layer).columns for layer in layers}
        self._cache = ActivationCache((), replay.inputs.room)
        self._places: dict[TrainableLayer, list[int]] = {layer: [] for layer in self._factors}
        self._batches = len(replay.inputs)

    def recording(self) -> AbstractContextManager[object]:
        def take(layer: TrainableLayer, inputs: Tensor) -> None:
            self._places[layer].append(len(self._cache))
            self._cache.append(inputs.clone())

        return watching_inputs(self._places, take)

    def get(self, layer: TrainableLayer, index: int) -> Tensor | None:
        """None unless the layer was recorded, and was called once for each batch."""
        if len(self._places.get(layer, ())) != self._batches:
            return None
        return self._cache[self._places[layer][index]] * (
            self._factors[layer] / channel_scales(layer).columns
        )


def keep_outputs(replay: Replay, module: nn.Module) -> None:
    """From now on, `replay` runs this part of the block once for each batch, if that gives the same result.

    The weights of the part, and of all that runs before it, must stay until `replay.shortcuts` is cleared.
    """
    outputs = ActivationCache((), replay.inputs.room)
    places: dict[int, int] = {}

    def recall(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index not in places:
            output = forward(*args, **kwargs)
            places[index] = len(outputs)
            outputs.append(hidden_states(output).clone())
            return output
        kept = outputs[places[index]].clone()
        return kept if isinstance(seen[0], Tensor) else (kept, *seen[0][1:])

    seen: list[Any] = []
    with module.register_forward_hook(lambda _, args, output: seen.append(output)):
        expected = replay.run(0)
    if len(seen) != 1 or not _holds_one_tensor(seen[0]):
        return
    replay.shortcuts[module] = recall
    # A module may leave something behind for a later one, which would then be the other batch's.
    *_, actual = map(replay.run, (0, 1, 0))
    if not torch.equal(actual, expected):
        del replay.shortcuts[module]


def _holds_one_tensor(output: Any) -> bool:
    first, *rest = output if type(output) is tuple else (output,)
    return isinstance(first, Tensor) and all(each is None for each in rest)
