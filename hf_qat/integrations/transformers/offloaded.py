"""Loads a student or a teacher: whole, or with its blocks offloaded to files when no process can hold it."""

import gc
import re
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.load import load_float, load_trainable
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import is_placeholder, placeholder
from hf_qat.layers.states import make_float
from hf_qat.log import silenced
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.serialization.source import Source

_LOADS_OWN_BLOCKS = ContextVar("loads_own_blocks", default=False)


def load_student(
    source: Source,
    config: QATConfig,
    device: torch.device,
    offload_folder: Path | None = None,
    from_pretrained: Callable[..., Any] | None = None,
) -> PreTrainedModel:
    """A trainable model. With an `offload_folder`, each process loads only some blocks and writes them
    there, and all then read a block from its file while they use it.
    """
    gc.collect()  # an earlier model refers to itself
    release_freed_memory()
    if offload_folder is None:
        return load_trainable(source, config, from_pretrained).to(device)
    context = copy_context()
    context.run(_LOADS_OWN_BLOCKS.set, True)
    model = context.run(load_trainable, source, config, from_pretrained)
    files = OffloadFolder(offload_folder)
    for name, block in _own_blocks(model).items():
        files.write(name, block)
    ranks.wait()
    for name, block in find_blocks(model).items():
        files.offload(name, block)
    return _moved(model, device)


def load_teacher(
    source: Source, train_mode: str, device: torch.device, offload_folder: Path | None = None
) -> PreTrainedModel:
    """A float model that computes in fp32. Beside a student with frozen weights, its blocks are in fp16."""
    if source.manifest is not None or (train_mode == "full" and offload_folder is None):
        return load_float(source).to(device)
    with silenced():
        config = QATConfig(bits=8, train_mode="full" if train_mode == "full" else "scales")
        model = load_student(source, config, device, offload_folder)
    make_float(model)
    return model


class BlocksOfOtherRanks:
    """The blocks of other processes. They are out of the model while it loads, and so are never read."""

    def __init__(self, model: PreTrainedModel) -> None:
        own = _own_blocks(model) if _LOADS_OWN_BLOCKS.get() else find_blocks(model)
        self._model = model
        self._blocks = {name: block for name, block in find_blocks(model).items() if name not in own}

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


def _own_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks that this process loads. They are dealt to the processes in turn."""
    return dict(list(find_blocks(model).items())[ranks.index() :: ranks.count()])


def _moved(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """`to` alone would give the placeholders of offloaded parameters real memory."""
    shapes = {each: each.shape for each in model.parameters() if is_placeholder(each)}
    for parameter in shapes:
        parameter.data = parameter.new_zeros(())
    model.to(device)
    for parameter, shape in shapes.items():
        parameter.data = parameter.data.expand(shape)
    return model
