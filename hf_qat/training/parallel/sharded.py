"""FSDP2: every process holds a shard of each weight, scale and optimizer state."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.data.batching import Batch
from hf_qat.integrations.fsdp import GatheredModel
from hf_qat.integrations.transformers.saving import save_pretrained
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import holding, stop_offloading
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.training.objective import Objective
from hf_qat.training.parallel.placement import Placement, local


class Sharded(Placement):
    """Parameters are gathered in fp32, so the codes do not depend on the precision of the computation."""

    kind = "Sharded"

    def __init__(self, objective: Objective) -> None:
        self.objective, model = objective, objective.model
        self.replicas, self.replica, self.part = ranks.count(), ranks.index(), ranks.index()
        mesh = init_device_mesh(model.device.type, (self.replicas,))
        for block in find_blocks(model).values():
            stop_offloading(block)
            fully_shard(block, mesh=mesh)
        fully_shard(objective, mesh=mesh)
        self.parameters = dict(model.named_parameters())

    def backward(self, batches: Sequence[Batch], tokens: int) -> float:
        total = 0.0
        for batch in batches:
            loss = self.objective(**batch) / tokens
            with torch.autocast(loss.device.type, enabled=False):
                (loss * self.replicas).backward()  # FSDP takes the mean over the ranks
            total += float(loss.detach())
        return total

    def squared_norm(self) -> Tensor:
        gradients = [local(each.grad) for each in self.parameters.values() if each.grad is not None]
        return torch.nn.utils.get_total_norm(gradients).square()

    def release(self, files: OffloadFolder) -> PreTrainedModel:
        model = GatheredModel(self.objective.model).model
        model.save_pretrained = partial(save_pretrained, model)
        for name, block in find_blocks(model).items():
            with holding(block):
                files.keep(name, block)
        return model
