"""Sharded loading: makes `from_pretrained` read only the blocks that this process owns."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import placeholder

_IS_SHARDED = ContextVar("is_sharded", default=False)


@contextmanager
def only_own_blocks() -> Iterator[None]:
    """A context in which a model loaded for QAT gets placeholders for the blocks of other processes."""
    token = _IS_SHARDED.set(True)
    try:
        yield
    finally:
        _IS_SHARDED.reset(token)


def own_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks that this process loads. They are dealt to the processes in turn."""
    return dict(list(find_blocks(model).items())[ranks.index() :: ranks.count()])


class BlocksOfOtherRanks:
    """The blocks of other processes. They are out of the model while it loads, and so are never read."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, own = model, own_blocks(model)
        self._blocks = {n: b for n, b in find_blocks(model).items() if n not in own and _IS_SHARDED.get()}

    def hold(self, name: str) -> bool:
        """Whether a module or tensor of this name lies inside one of the blocks."""
        return any(name.startswith(f"{block}.") for block in self._blocks)

    def take_out(self) -> None:
        model = self._model
        for name in self._blocks:
            model.set_submodule(name, nn.Module())
            bare = re.escape(name.removeprefix(f"{model.base_model_prefix}."))
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, rf"(^|\.){bare}\."}

    def put_back(self) -> None:
        device = self._model.device
        for name, block in self._blocks.items():
            for module in block.modules():
                for leaf, parameter in list(module.named_parameters(recurse=False)):
                    setattr(module, leaf, nn.Parameter(placeholder(parameter.shape, parameter.dtype, device)))
                for leaf, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, leaf, torch.zeros_like(buffer, device=device))
            self._model.set_submodule(name, block.eval())
