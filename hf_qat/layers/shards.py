"""Reads and writes models and tensors in the same way whether or not FSDP2 has sharded them.

Sharded ones are recognized by their methods, because not every build of torch has `torch.distributed`.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.integrations.private_names import meta_model


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "reshard") for module in model.modules())


def stock_class(model: nn.Module) -> Any:
    """The model's class without the subclass that FSDP gives it."""
    return next(kind for kind in type(model).__mro__ if not hasattr(kind, "reshard"))


def whole(tensor: Any) -> Tensor:
    """The full tensor, detached. If it is sharded, all ranks must call this."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def fill_shard(tensor: Any, value: Tensor) -> None:
    """Copies `value` into a tensor, or this rank's part of it into a sharded one."""
    if hasattr(tensor, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor  # not every build of torch has it

        value = distribute_tensor(value.detach(), tensor.device_mesh, tensor.placements, src_data_rank=None)
    with torch.no_grad():
        tensor.copy_(value)


def empty_like(model: PreTrainedModel) -> PreTrainedModel:
    """An unquantized, unsharded model of the same architecture, in fp32 on the meta device."""
    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)
    return meta_model(stock_class(model), config, dtype=torch.float32)
