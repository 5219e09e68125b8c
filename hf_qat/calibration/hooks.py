"""Forward hooks that show what flows into modules, and the gradients that flow back to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.layers.base import PROJECTIONS, StopForward
from hf_qat.layers.trainable import TrainableLayer

Watcher = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Callable[[Tensor], object] | None]
"""Given a module with one call's args, kwargs and output, it returns what takes that output's gradient."""


def hooked(modules: Iterable[nn.Module], hook: Callable[..., Any], after: bool = False) -> ExitStack:
    """Inside, each call first runs `hook(module, args, kwargs)`. Run `after` it, that gets the output too."""
    hooks = ExitStack()
    for module in modules:
        register = module.register_forward_hook if after else module.register_forward_pre_hook
        hooks.enter_context(register(hook, with_kwargs=True))
    return hooks


def hidden_states(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def input_groups(run: Callable[[], Any], layers: Iterable[TrainableLayer]) -> list[list[TrainableLayer]]:
    """The projections that `run` calls, in order. Those that read one tensor, like q and k, are a group."""
    groups: dict[int, tuple[Tensor, list[TrainableLayer]]] = {}
    waiting = {layer for layer in layers if isinstance(layer, PROJECTIONS)}

    def watch(layer: TrainableLayer, args: tuple[Tensor, ...], kwargs: object) -> None:
        if args and layer in waiting:
            waiting.remove(layer)
            groups.setdefault(id(args[0]), (args[0], []))[1].append(layer)

    with hooked(waiting, watch):
        run()
    return [group for _, group in groups.values()]


@contextmanager
def noting_calls(modules: Sequence[nn.Module]) -> Iterator[list[Any]]:
    """Afterwards the list has the modules by their first call, the same on every rank, then the others."""
    called: list[int] = []
    ordered: list[Any] = []
    with hooked(modules, lambda module, *_: called.append(modules.index(module))):
        yield ordered
    ordered += [modules[at] for at in dict.fromkeys([*ranks.gathered(called)[0], *range(len(modules))])]


def watching_inputs(layers: Iterable[nn.Module], take: Callable[[Any, Tensor], None]) -> ExitStack:
    """Inside, `take` gets each layer with its inputs, as `[tokens, width]`."""
    return hooked(layers, lambda layer, args, _: take(layer, args[0].detach().reshape(-1, args[0].shape[-1])))


def input_of(layer: nn.Module, run: Callable[[], Any], finish: bool = False) -> tuple[Tensor | None, Any]:
    """The layer's first inputs, if `run` calls it. With `finish`, `run` goes on and gives its result too."""
    seen: list[Tensor] = []
    result = None

    def take(_: nn.Module, inputs: Tensor) -> None:
        seen.append(inputs)
        if not finish:
            raise StopForward

    with watching_inputs([layer], take), suppress(StopForward):
        result = run()
    return (seen[0] if seen and len(seen[0]) else None), result


def backpropagate(
    modules: Iterable[nn.Module], run: Callable[[], tuple[Tensor, Tensor] | None], watch: Watcher
) -> None:
    """Finds the gradients of the modules' outputs alone. `run` returns a result and its gradient."""
    anchor = torch.zeros((), requires_grad=True)

    def attach(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        # Some modules run without gradients, such as the indexer of sparse attention.
        if not torch.is_grad_enabled() or (take := watch(module, args, kwargs, output)) is None:
            return None

        def hand_over(gradient: Tensor) -> None:
            take(gradient)

        watched = hidden_states(output) + anchor
        watched.register_hook(hand_over)
        return watched if isinstance(output, Tensor) else type(output)((watched, *output[1:]))

    with hooked(modules, attach, after=True), torch.enable_grad():
        if (result := run()) is not None and result[0].requires_grad:
            torch.autograd.grad(result[0], anchor, result[1].to(result[0].dtype), allow_unused=True)
