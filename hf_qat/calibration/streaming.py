"""Lends a device to a model that does not fit it: the blocks stay on the host, and go over one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from hf_qat.errors import QATError, first_line
from hf_qat.integrations.peft.lora import peft_wrappers
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import is_offloaded, move, stop_offloading
from hf_qat.serialization.offloading import HostBlocks


@contextmanager
def streaming(model: PreTrainedModel, device: torch.device | str | None) -> Iterator[HostBlocks | None]:
    """Inside, the model runs on `device`. A change to a block lasts only if the block is `set_aside`."""
    try:
        target = model.device if device is None else torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:  # the first, where torch was built without that device
        raise QATError(
            f"device={device!r} cannot be used ({first_line(error)}): name one that is there."
        ) from error
    if target == model.device:
        yield None
        return
    blocks, host = find_blocks(model), HostBlocks()
    if not all(each.is_cpu for each in model.parameters()) or any(map(is_offloaded, blocks.values())):
        raise QATError("device= is for a whole model on the CPU: load it there, or leave out device=.")
    if peft_wrappers(model):
        raise QATError("A model with adapters cannot be streamed: calibrate it before you add them.")
    for name, block in blocks.items():
        host.set_aside(name, block)
    try:
        move(model, target)
        yield host
    finally:
        move(model, torch.device("cpu"))
        for block in blocks.values():
            stop_offloading(block)
