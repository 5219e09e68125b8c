"""Pipeline parallelism under torch's 1F1B schedule, combined with data parallelism over its replicas."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.stacks import wrapped
from hf_qat.data.batching import Batch
from hf_qat.kernels.device import ambient_dtype, computing_in
from hf_qat.layers.base import StopForward
from hf_qat.layers.offloading import make_placeholder, stop_offloading
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.training.objective import Objective
from hf_qat.training.parallel.placement import Placement
from hf_qat.training.parallel.splitting import Outline, stage_bounds, stub


class _Stage(nn.Module):
    """Maps the previous stage's hidden states to the next stage's or, in the last stage, to the loss.

    torch's stages exchange tensors of a fixed size, but batches vary. So the states travel flat and padded.
    """

    def __init__(self, objective: Objective, outline: Outline, start: int, stop: int) -> None:
        super().__init__()
        self.objective, self._outline, blocks = objective, outline, list(outline.blocks.values())
        self._earlier, self._later = blocks[:start], blocks[stop:]
        self.compute_dtype, self.sent_size = torch.float32, 0
        self.batches: Sequence[Batch] = ()
        for block in (*self._earlier, *self._later):
            vars(block)["gradient_checkpointing"] = False

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        batch = self.batches[int(number)]
        shape = self._outline.hidden_shape(batch["input_ids"].shape)
        with ExitStack() as stubs, computing_in(self.compute_dtype, received.device):
            if self._earlier:
                stubs.enter_context(self._outline.stubbed_prelude(batch["input_ids"].shape))
            stubs.enter_context(wrapped(self._earlier, stub(lambda: received[: shape.numel()].view(shape))))
            stubs.enter_context(wrapped(self._later, _end_stage))
            try:
                return self.objective(**batch).view(1)
            except StopForward as end:
                return nn.functional.pad(end.args[0].float().flatten(), (0, self.sent_size - shape.numel()))


def _end_stage(forward: object, hidden_states: Tensor, *args: Any, **kwargs: Any) -> None:
    """Stops the forward pass at the next stage's first block, and hands over that block's input."""
    raise StopForward(hidden_states)


class Pipeline(Placement):
    """Each process holds the blocks of one stage. Consecutive ranks form a replica."""

    kind = "Pipeline"

    def __init__(
        self, objective: Objective, stages: int, micro_batches: int, usual: int, longest: int
    ) -> None:
        """A micro-batch has at most `usual` positions, unless it is one example of up to `longest`."""
        self._capacities, self._schedules = (usual, longest), dict[int, Schedule1F1B]()
        self.objective, model = objective, objective.model
        self.replicas = ranks.count() // stages
        self.replica, self.part = divmod(ranks.index(), stages)
        self._is_first, self._is_last, self._last = self.part == 0, self.part == stages - 1, stages - 1
        mesh = init_device_mesh(model.device.type, (self.replicas, stages), mesh_dim_names=("data", "stage"))
        self._same_stage, self._same_replica = mesh.get_group("data"), mesh.get_group("stage")
        ends = [[first, first + stages - 1] for first in range(0, ranks.count(), stages)]
        self._both_ends, _ = dist.new_subgroups_by_enumeration(ends)

        self._outline = outline = Outline(model)
        start, stop = stage_bounds(model, stages)[self.part : self.part + 2]
        self._blocks = dict(list(outline.blocks.items())[start:stop])
        objective.blocks = list(self._blocks.values())
        self._keep_own_parameters()

        self._stage = _Stage(objective, outline, start, stop)
        self._numbers = torch.arange(micro_batches, device=model.device)

    def backward(self, batches: Sequence[Batch], tokens: int) -> float:
        device, numbers, losses = self._numbers.device, self._numbers, list[Tensor]()
        largest = max(each["input_ids"].numel() for each in batches)
        capacity = next(each for each in self._capacities if largest <= each)
        self._stage.batches = batches
        self._stage.sent_size = self._outline.hidden_shape((1, capacity)).numel()
        self._tokens, self._stage.compute_dtype = tokens, ambient_dtype(device)
        self.schedule = self._schedule_for(self._stage.sent_size)
        with computing_in(torch.float32, device):  # the stage has an autocast of its own
            ending: dict[str, Any] = {"target": numbers, "losses": losses} if self._is_last else {}
            self.schedule.step(*[numbers] * self._is_first, number=numbers, **ending, return_outputs=False)

        learned = [each for each in self.parameters.values() if each.requires_grad]
        for parameter in learned:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        ranks.add_up(_gradients(learned), self._same_stage)
        if self._is_first or self._is_last:
            ranks.add_up(_gradients(self._tied), self._both_ends)
        return sum(float(loss.detach()) for loss in losses)

    def squared_norm(self) -> Tensor:
        counted_by_first = set() if self._is_first else set(self._tied)
        gradients = _gradients([each for each in self.parameters.values() if each not in counted_by_first])
        return torch.nn.utils.get_total_norm(gradients).square() / self.replicas

    def release(self, files: OffloadFolder) -> PreTrainedModel:
        for name, block in self._blocks.items() if self.replica == 0 else ():
            files.write(name, block)
        for owner, parameters in (0, self._first_holds), (self._last, self._last_holds):
            for parameter in parameters:
                parameter.data = parameter.data.contiguous()
            ranks.copy_from(owner, parameters)
        ranks.wait()
        for name, block in self._outline.blocks.items():
            files.offload(name, block)
        return self.objective.model

    def _schedule_for(self, size: int) -> Schedule1F1B:
        if size not in self._schedules:
            hidden = torch.empty(size, device=self._numbers.device, requires_grad=True)
            sent: dict[str, Any] = {
                "input_args": (self._numbers[:1] if self._is_first else hidden,),
                "output_args": (hidden.new_empty(1).requires_grad_() if self._is_last else hidden,),
            }
            stage = PipelineStage(
                self._stage, self.part, self._last + 1, hidden.device, group=self._same_replica, **sent
            )
            self._schedules[size] = Schedule1F1B(stage, len(self._numbers), self._mean, scale_grads=False)
        return self._schedules[size]

    def _keep_own_parameters(self) -> None:
        """Loads this stage's blocks, and frees the embeddings or the head if another stage runs them."""
        self._first_holds, self._last_holds = (
            list(dict.fromkeys(each for module in modules for each in module.parameters(recurse=False)))
            for modules in (self._outline.prelude, self._outline.ending)
        )
        self._tied = [each for each in self._first_holds if each in set(self._last_holds)]
        own = {*(self._first_holds * self._is_first), *(self._last_holds * self._is_last)}
        for parameter in {*self._first_holds, *self._last_holds} - own:
            make_placeholder(parameter)
        for block in self._blocks.values():
            stop_offloading(block)
            own.update(block.parameters())
        named = self.objective.model.named_parameters()
        self.parameters = {name: each for name, each in named if each in own}

    def _mean(self, summed: Tensor, target: Tensor) -> Tensor:
        return summed.sum() / self._tokens


def _gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [each.grad for each in parameters if each.grad is not None]
