"""Loads a student or a teacher: whole, or with its blocks offloaded when the device cannot hold it."""

import gc
import re
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.integrations.private_names import release_pinned_memory
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.load import load_float, load_trainable
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import placeholder
from hf_qat.layers.states import make_float
from hf_qat.log import silenced
from hf_qat.serialization.offloading import HostBlocks, OffloadFolder
from hf_qat.serialization.source import Source

_LOADED_BLOCKS = ContextVar("loaded_blocks", default=slice(None))


@dataclass(frozen=True)
class Offloading:
    """Where a model's blocks lie while they do not run."""

    folder: Path | None = None
    """None stands for the host's memory."""
    rounds: int = 1
    """A process loads its blocks in so many parts, since the device may not hold them all."""
    is_shared: bool = False
    """Whether each rank loads only some blocks into the folder. All ranks must then load the model."""
    is_pinned: bool = False

    def store(self) -> OffloadFolder | HostBlocks:
        return OffloadFolder(self.folder) if self.folder else HostBlocks(self.is_pinned)


def load_student(
    source: Source,
    config: QATConfig,
    device: torch.device,
    offloading: Offloading | None = None,
    from_pretrained: Callable[..., Any] | None = None,
) -> PreTrainedModel:
    """A trainable model. With `offloading`, a block is on the device only while it runs."""

    def load(blocks: slice) -> PreTrainedModel:
        gc.collect()  # an earlier model refers to itself
        release_freed_memory()
        release_pinned_memory()
        context = copy_context()
        context.run(_LOADED_BLOCKS.set, blocks)
        return context.run(load_trainable, source, config, from_pretrained, device)

    if offloading is None:
        return load(slice(None))
    rank, world = (ranks.index(), ranks.count()) if offloading.is_shared else (0, 1)
    store = offloading.store()

    def load_and_write(number: int) -> PreTrainedModel:
        own = slice(rank + number * world, None, world * offloading.rounds)
        model = load(own)
        for name, block in list(find_blocks(model).items())[own]:
            store.write(name, block)
        return model

    for number in range(1, offloading.rounds):
        with silenced():
            load_and_write(number)
    model = load_and_write(0)
    if offloading.is_shared:
        ranks.wait()
    for name, block in find_blocks(model).items():
        store.offload(name, block)
    release_freed_memory()
    return model


def offload_blocks(model: PreTrainedModel, offloading: Offloading) -> None:
    """Offloads a model that this rank holds whole."""
    store = offloading.store()
    for name, block in find_blocks(model).items():
        store.set_aside(name, block)


def load_teacher(
    source: Source, train_mode: str, device: torch.device, offloading: Offloading | None = None
) -> PreTrainedModel:
    """A float model that computes in fp32. Beside a student with frozen weights, its blocks are in fp16."""
    if offloading is None and (source.manifest is not None or train_mode == "full"):
        return load_float(source, device=device)
    if offloading is not None and source.manifest is not None:
        return load_saved(source, device, offloading)
    with silenced():
        config = QATConfig(bits=8, train_mode="full" if train_mode == "full" else "scales")
        model = load_student(source, config, device, offloading)
    make_float(model)
    return model


def load_saved(source: Source, device: torch.device, offloading: Offloading) -> PreTrainedModel:
    """A saved model with offloaded blocks. It gives the logits of `load_packed` in fp32."""
    with silenced():
        return load_student(source, QATConfig(train_mode="scales"), device, offloading).requires_grad_(False)


class SkippedBlocks:
    """The blocks of other ranks or rounds. They are out of the model while it loads, so they are not read."""

    def __init__(self, model: PreTrainedModel) -> None:
        own = list(find_blocks(model))[_LOADED_BLOCKS.get()]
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
