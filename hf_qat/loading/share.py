"""Makes `from_pretrained` read only this process's share of the blocks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.layers.base import find_blocks
from hf_qat.layers.paging import hollow

_IS_SHARED = ContextVar("is_shared", default=False)


@contextmanager
def only_own_blocks() -> Iterator[None]:
    """A model that is loaded for training inside has no values in the other blocks."""
    token = _IS_SHARED.set(True)
    try:
        yield
    finally:
        _IS_SHARED.reset(token)


def own_blocks(model: nn.Module) -> dict[str, nn.Module]:
    return dict(list(find_blocks(model).items())[ranks.index() :: ranks.count()])


class OthersBlocks:
    """They are out of the model while it loads, so that their tensors are never read."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, own = model, own_blocks(model)
        self._blocks = {n: b for n, b in find_blocks(model).items() if n not in own and _IS_SHARED.get()}

    def hold(self, name: str) -> bool:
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
                    setattr(module, leaf, nn.Parameter(hollow(parameter.shape, parameter.dtype, device)))
                for leaf, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, leaf, torch.zeros_like(buffer, device=device))
            self._model.set_submodule(name, block.eval())
