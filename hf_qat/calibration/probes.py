"""Looks at what flows through a block's layers."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from hf_qat.calibration.stacks import StopForward
from hf_qat.layers.trainable import TrainableLayer


def input_groups(run: Callable[[], Any], layers: Iterable[TrainableLayer]) -> list[list[TrainableLayer]]:
    """The projections that `run` calls, in order. Those that read the same tensor form a group."""
    groups: dict[int, tuple[Tensor, list[TrainableLayer]]] = {}
    waiting = {layer for layer in layers if not isinstance(layer, nn.Embedding)}

    def watch(layer: TrainableLayer, args: tuple[Tensor, ...]) -> None:
        if args and layer in waiting:
            waiting.remove(layer)
            groups.setdefault(id(args[0]), (args[0], []))[1].append(layer)

    with ExitStack() as hooks:
        for layer in waiting:
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        run()
    return [group for _, group in groups.values()]


def input_of(layer: nn.Module, run: Callable[[], Any], finish: bool = False) -> tuple[Tensor | None, Any]:
    """What the layer first receives, if it is called. With `finish`, also the result of `run`."""
    seen: list[Tensor] = []
    result = None

    def watch(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0])
        if not finish:
            raise StopForward

    with layer.register_forward_pre_hook(watch), suppress(StopForward):
        result = run()
    return (seen[0] if seen else None), result
