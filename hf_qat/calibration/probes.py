"""Looks at what flows through a block's layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.layers.base import PROJECTIONS, StopForward
from hf_qat.layers.trainable import TrainableLayer


def input_groups(run: Callable[[], Any], layers: Iterable[TrainableLayer]) -> list[list[TrainableLayer]]:
    """The projections that `run` calls, in order. Those that read the same tensor form a group."""
    groups: dict[int, tuple[Tensor, list[TrainableLayer]]] = {}
    waiting = {layer for layer in layers if isinstance(layer, PROJECTIONS)}

    def watch(layer: TrainableLayer, args: tuple[Tensor, ...]) -> None:
        if args and layer in waiting:
            waiting.remove(layer)
            groups.setdefault(id(args[0]), (args[0], []))[1].append(layer)

    with ExitStack() as hooks:
        for layer in waiting:
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        run()
    return [group for _, group in groups.values()]


def call_order(run: Callable[[], Any], modules: Sequence[nn.Module]) -> list[Any]:
    """The modules by their first call, the same on every rank. Those that are not called come last."""
    called: list[int] = []
    with ExitStack() as hooks:
        for index, module in enumerate(modules):
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, at=index: called.append(at)))
        run()
    return [modules[index] for index in dict.fromkeys([*ranks.gathered(called)[0], *range(len(modules))])]


@contextmanager
def watching_inputs(
    layers: Iterable[TrainableLayer], take: Callable[[TrainableLayer, Tensor], None]
) -> Iterator[None]:
    """Inside, `take` gets what each layer receives, as `[tokens, width]`."""

    def watch(layer: TrainableLayer, args: tuple[Tensor, ...]) -> None:
        take(layer, args[0].detach().reshape(-1, args[0].shape[-1]))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        yield


def input_of(
    layer: TrainableLayer, run: Callable[[], Any], finish: bool = False
) -> tuple[Tensor | None, Any]:
    """What the layer first receives, if it is called. With `finish`, also the result of `run`."""
    seen: list[Tensor] = []
    result = None

    def take(_: TrainableLayer, rows: Tensor) -> None:
        seen.append(rows)
        if not finish:
            raise StopForward

    with watching_inputs([layer], take), suppress(StopForward):
        result = run()
    return (seen[0] if seen and len(seen[0]) else None), result
