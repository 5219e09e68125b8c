"""Loads a student or a teacher: whole, or with its blocks offloaded to files when no process can hold it."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.load import load_float, load_narrow, load_trainable
from hf_qat.integrations.transformers.sharded_loading import only_own_blocks, own_blocks
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.states import make_float
from hf_qat.log import silenced
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.serialization.source import Source


def load_student(
    source: Source,
    config: QATConfig,
    device: torch.device,
    offload_folder: Path | None = None,
    from_pretrained: Callable[..., Any] | None = None,
) -> PreTrainedModel:
    """A trainable model. With an `offload_folder`, each process loads a share of the blocks and writes it
    there, and all then read a block from its file while they use it.
    """
    gc.collect()  # an earlier model refers to itself
    release_freed_memory()
    if offload_folder is None:
        return load_trainable(source, config, from_pretrained).to(device)
    with only_own_blocks():
        model = load_trainable(source, config, from_pretrained)
    files = OffloadFolder(offload_folder)
    for name, block in own_blocks(model).items():
        files.write(name, block)
    ranks.wait()
    for name, block in find_blocks(model).items():
        files.offload(name, block)
    return _moved(model, device)


def load_teacher(
    source: Source, train_mode: str, device: torch.device, offload_folder: Path | None = None
) -> PreTrainedModel:
    """A float model. Unless the student's `train_mode` is "full", it holds its blocks' weights in fp16."""
    if offload_folder is None or source.manifest is not None:
        return (load_float if train_mode == "full" else load_narrow)(source).to(device)
    with silenced():
        config = QATConfig(bits=8, train_mode="full" if train_mode == "full" else "scales")
        model = load_student(source, config, device, offload_folder)
    make_float(model)
    return model


def _moved(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """`to` alone would give the placeholders of offloaded parameters real memory."""
    shapes = {each: each.shape for each in model.parameters() if is_placeholder(each)}
    for parameter in shapes:
        parameter.data = parameter.new_zeros(())
    model.to(device)
    for parameter, shape in shapes.items():
        parameter.data = parameter.data.expand(shape)
    return model
