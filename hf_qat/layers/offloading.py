"""Offloading: a block's parameters are in memory only while it runs, so no process holds a whole model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hf_qat.kernels.device import release_freed_memory

Read = Callable[[], Mapping[str, Tensor]]
"""Gives a block's parameters, by their names within it."""


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that take no memory. Unlike a meta tensor's, its device is a real one."""
    return torch.zeros((), dtype=dtype, device=device).expand(*shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def make_placeholder(parameter: nn.Parameter) -> None:
    parameter.data = placeholder(parameter.shape, parameter.dtype, parameter.device)


def move(model: nn.Module, device: torch.device) -> None:
    """`to` alone would give the placeholders of offloaded parameters real memory."""
    shapes = {each: each.shape for each in model.parameters() if is_placeholder(each)}
    for parameter in shapes:
        parameter.data = parameter.new_zeros(())
    model.to(device)
    for parameter, shape in shapes.items():
        parameter.data = parameter.data.expand(shape)


class _Offload:
    """Wraps a block's `forward`, so that its parameters are read before it and dropped after it."""

    def __init__(self, block: nn.Module, read: Read) -> None:
        self.read, self._block, self._holders = read, block, 0
        self._forward, block.forward = block.forward, self._call

    def fill(self) -> None:
        tensors = self.read()
        for name, parameter in self._block.named_parameters():
            parameter.data = tensors[name].to(parameter.device, non_blocking=parameter.is_cuda)

    def empty(self) -> None:
        # A block's own parameters are used by its hooks, which run before its forward pass does.
        for part in self._block.children():
            for parameter in part.parameters():
                make_placeholder(parameter)

    @contextmanager
    def holding(self) -> Iterator[None]:
        if not self._holders:
            self.fill()
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self.empty()

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # what each block keeps for the backward pass would pin its freed pages
            release_freed_memory()
        with self.holding():
            return self._forward(*args, **kwargs)


def offload_to(block: nn.Module, read: Read) -> None:
    """From now on, the block reads its parameters whenever it needs them. Changes to them are lost."""
    if is_offloaded(block):
        vars(block)["offload"].read = read
    else:
        vars(block)["offload"] = offload = _Offload(block, read)
        offload.empty()
    if own := dict(block.named_parameters(recurse=False)):  # they stay, so they must be right from the start
        tensors = read()
        for name, parameter in own.items():
            parameter.data = tensors[name].to(parameter.device, copy=True)


def is_offloaded(block: nn.Module) -> bool:
    return isinstance(vars(block).get("offload"), _Offload)


def holding(block: nn.Module) -> AbstractContextManager[None]:
    """A context in which the block's parameters have their values, even if it is offloaded."""
    return vars(block)["offload"].holding() if is_offloaded(block) else nullcontext()


def stop_offloading(block: nn.Module) -> None:
    """Reads an offloaded block's parameters once more, and keeps them in memory from now on."""
    vars(block).pop("offload").fill()
    del block.forward
    for parameter in (each for each in block.parameters() if each.is_cpu):
        parameter.data = parameter.data.clone()  # no longer a view of a file
