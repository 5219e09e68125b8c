"""Finds a model's stacks of blocks, and records their arguments so that each block can run on its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.activation_cache import ActivationCache, Room
from hf_qat.calibration.batches import Batch
from hf_qat.calibration.hooks import hidden_states, hooked
from hf_qat.layers.base import StopForward, block_lists, find_layers
from hf_qat.layers.trainable import TrainableLayer


@dataclass(frozen=True)
class Call:
    """A block and its arguments for one batch, but for the hidden states."""

    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_by_name: bool

    def __call__(self, hidden: Tensor) -> Tensor:
        if self.is_by_name:
            return hidden_states(self.block(hidden_states=hidden, **self.kwargs))
        return hidden_states(self.block(hidden, *self.args, **self.kwargs))


@dataclass(frozen=True)
class Replay:
    """Runs the first of a stack's remaining blocks by itself, on the inputs that each batch gave it."""

    calls: Sequence[Sequence[Call]]
    """By block, then by batch."""
    inputs: ActivationCache
    shortcuts: dict[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    """For parts of the block, wrappers as for `wrapped`, which take the batch's index first."""

    def run(self, index: int) -> Tensor:
        with ExitStack() as parts:
            for module, shortcut in self.shortcuts.items():
                parts.enter_context(wrapped([module], partial(shortcut, index)))
            return self.calls[0][index](self.inputs[index])

    def advanced(self) -> "Replay":
        """The replay of the next block, whose inputs are this one's outputs with the weights now in force."""
        outputs = map(self.run, range(len(self.calls[0])))
        return Replay(self.calls[1:], ActivationCache(outputs, self.inputs.room))


@dataclass(frozen=True)
class Stack:
    """Blocks that each take the output of the one before."""

    blocks: list[nn.Module]
    passes_only_hidden: bool

    def trace(self, model: PreTrainedModel, batches: Sequence[Batch], room: Room) -> Replay:
        """Records what the blocks receive while the model runs on each batch."""
        calls: list[list[Call]] = [[] for _ in self.blocks]

        def first_inputs() -> Iterator[Tensor]:
            for batch in batches:
                with wrapped(self.blocks if self.passes_only_hidden else [], _skipping):
                    seen = _record(model, batch, self.blocks)
                for of_block, (call, _, _) in zip(calls, seen, strict=True):
                    of_block.append(call)
                yield seen[0][1]

        return Replay(calls, ActivationCache(first_inputs(), room))


def find_stacks(model: PreTrainedModel, batch: Batch) -> list[Stack]:
    """The outermost lists of modules that, tried on `batch`, give the same outputs when run one by one."""
    stacks = []
    for blocks in (list(named.values()) for named in block_lists(model)):
        if not any(find_layers(block, TrainableLayer) for block in blocks):
            continue
        seen = _record(model, batch, blocks)
        if all(ranks.gathered([call.block for call, _, _ in seen] == blocks and _replays(seen))):
            alike = all(
                isinstance(output, Tensor) and output.shape == given.shape for _, given, output in seen
            )
            stacks.append(Stack(blocks, alike))
    return stacks


def run_without_head(model: PreTrainedModel, batch: Batch) -> None:
    """Runs the model up to the input of its head, since logits take much time and memory."""

    def stop(module: nn.Module, args: Any) -> None:
        raise StopForward

    head = model.get_output_embeddings()
    # Other hooks may need the inputs of a quantized head. A float one is not worth moving or gathering.
    is_first = not isinstance(head, TrainableLayer)
    stopping = nullcontext() if head is None else head.register_forward_pre_hook(stop, prepend=is_first)
    with stopping, suppress(StopForward):
        model(**batch.inputs)


@contextmanager
def wrapped(blocks: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, each block's forward pass is `wrapper(forward, *args, **kwargs)`."""
    own: list[Callable[..., Any] | None] = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = partial(wrapper, block.forward)
    try:
        yield
    finally:
        for block, forward in zip(blocks, own, strict=True):
            del block.forward
            if forward is not None:  # Accelerate's device hooks live there
                block.forward = forward


def recomputing(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A wrapper for `wrapped` that keeps no activations, and runs the block again in the backward pass."""
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _record(model: PreTrainedModel, batch: Batch, blocks: list[nn.Module]) -> list[tuple[Call, Any, Any]]:
    """The call, input and output of each block."""
    seen = []

    def watch(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        kwargs = dict(kwargs)
        hidden = args[0] if args else kwargs.pop("hidden_states", None)
        seen.append((Call(block, args[1:], kwargs, not args), hidden, output))

    with hooked(set(blocks), watch, after=True):
        run_without_head(model, batch)
    return seen


def _replays(seen: list[tuple[Call, Any, Any]]) -> bool:
    """Whether the recorded calls, chained without the model around them, give the recorded outputs."""
    hidden = seen[0][1]
    if not isinstance(hidden, Tensor) or len({call.block for call, _, _ in seen}) < len(seen):
        return False
    for call, given, output in seen:
        if not (isinstance(given, Tensor) and _same(hidden, given)):
            return False
        try:
            hidden = call(given)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # the first call has changed its arguments, such as a cache
            return False
        if not _same(hidden, hidden_states(output)):
            return False
    return True


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second.to(first), 1e-2, 1e-4, equal_nan=True)


def _skipping(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A wrapper for `wrapped` that hands the input on, so that recording a block's call costs nothing."""
    return hidden_states
