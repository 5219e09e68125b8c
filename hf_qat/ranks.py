"""Collective operations over the processes (ranks) of a distributed job. In one process they are no-ops."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_qat.errors import QATError

Value = TypeVar("Value")
_BUCKET_VALUES = 1 << 23


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_first() -> bool:
    return index() == 0


def gathered(value: Value) -> list[Value]:
    """All-gathers a small picklable value: every rank's, in rank order."""
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def wait() -> None:
    gathered(None)


def first_does(work: Callable[[], Value]) -> Value:
    """Runs `work` on rank 0 alone. Every rank returns its small result, or raises its `QATError`."""
    outcome: Any = None
    try:
        outcome = work() if is_first() else None
    except QATError as error:
        if count() == 1:
            raise
        outcome = error
    outcome = gathered(outcome)[0]
    if isinstance(outcome, QATError):
        raise outcome
    return outcome


def add_up(tensors: Iterable[Tensor], group: Any = None) -> None:
    """All-reduces in place: each tensor becomes its sum over the ranks of `group`, by default all."""
    if count() == 1 or dist.get_world_size(group) == 1:
        return
    for bucket in buckets(tensors, torch.numel, _BUCKET_VALUES):  # each message has a fixed cost
        flat = bucket[0].reshape(-1) if len(bucket) == 1 else torch.cat([each.flatten() for each in bucket])
        dist.all_reduce(flat, group=group)
        for tensor, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def take_largest(tensors: Iterable[Tensor]) -> None:
    """All-reduces in place: each tensor becomes its elementwise maximum over the ranks."""
    if count() > 1:
        for tensor in tensors:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)


def copy_from(rank: int, tensors: Iterable[Tensor]) -> None:
    """Broadcasts the tensors of `rank` to the others, in place."""
    if count() > 1:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), src=rank)


def divided(tasks: Sequence[Callable[[], Sequence[Tensor]]], device: torch.device) -> list[Sequence[Tensor]]:
    """Deals the tasks to the ranks in turn, and gives every rank all results, on `device`."""
    own = {at: task() for at, task in enumerate(tasks) if at % count() == index()}
    if count() == 1:
        return list(own.values())
    kinds = gathered({at: [(each.shape, each.dtype) for each in result] for at, result in own.items()})
    results: list[Sequence[Tensor]] = []
    for at in range(len(tasks)):
        blank = (torch.empty(shape, dtype=dtype, device=device) for shape, dtype in kinds[at % count()][at])
        results.append([each.contiguous() for each in own.pop(at, blank)])
        copy_from(at % count(), results[-1])
    return results


def buckets(items: Iterable[Value], size_of: Callable[[Value], int], room: int) -> Iterator[list[Value]]:
    """Groups consecutive items while their sizes fit in `room`. A larger item stands alone."""
    bucket: list[Value] = []
    for item in items:
        if bucket and sum(map(size_of, bucket)) + size_of(item) > room:
            yield bucket
            bucket = []
        bucket.append(item)
    if bucket:
        yield bucket
