"""Sharded checkpoints, in which each process writes and reads only the tensors that it holds.

They do not use `torch.distributed.checkpoint`: its default format runs pickles when it is opened, and its
safetensors reader accepts a checkpoint that has lost a shard.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.integrations.private_names import tree_map_only
from hf_qat.layers.resuming import ID_LEAF, resumes_in
from hf_qat.serialization.atomic import atomic_file, writing_to
from hf_qat.training.parallel.placement import Placement, local

LAYOUT_NAME = "layout.json"


class ShardedCheckpoints:
    """Saves and restores a placement's tensors with its optimizer and scheduler. All ranks must take part."""

    def __init__(self, placement: Placement, optimizer: Any, scheduler: Any, version: int = 1) -> None:
        """`version` is that of the model's manifest. The first release tells grids apart by nothing else."""
        self._part, self._optimizer, self._scheduler = placement.part, optimizer, scheduler
        self._files = f"part-{placement.part}.safetensors", f"optimizer-{placement.part}.pt"
        self._tensors = {**placement.parameters, **dict(placement.objective.model.named_buffers())}
        sizes = {"processes": ranks.count(), "replicas": placement.replicas}
        self._layout = {"format_version": version, "kind": placement.kind, **sizes}

    def save(self, folder: Path, state: TrainerState) -> None:
        """`trainer_state.json` is written last, and marks the checkpoint as complete."""
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)  # so that a killed writer's drafts are removed with it
        if ranks.gathered(self._part).index(self._part) == ranks.index():  # one replica writes for all
            with atomic_file(folder / self._files[0]) as draft:
                save_file({name: shard.contiguous() for name, shard in self._shards().items()}, draft)
            optimizer = tree_map_only(DTensor, local, self._optimizer.state_dict())
            with atomic_file(folder / self._files[1]) as draft, draft.open("wb") as file:
                torch.save({"optimizer": optimizer, "scheduler": self._scheduler.state_dict()}, file)
        ranks.wait()
        if ranks.is_first():
            with atomic_file(folder / LAYOUT_NAME) as draft:
                draft.write_text(json.dumps(self._layout))
            with atomic_file(folder / TRAINER_STATE_NAME) as draft:
                state.save_to_json(str(draft))

    @torch.no_grad()
    def load(self, folder: Path) -> TrainerState:
        _require_files(folder, LAYOUT_NAME, TRAINER_STATE_NAME)
        found = json.loads((folder / LAYOUT_NAME).read_text())
        mismatch = f"{folder} is of another model or layout ({found}): resume as its run was launched."
        if found not in (self._layout, self._layout | {"format_version": 1}):
            raise QATError(mismatch)
        _require_files(folder, *self._files)
        stored, shards = load_file(folder / self._files[0]), self._shards()
        if _kinds(stored) != _kinds(shards):
            raise QATError(mismatch)
        for name, shard in shards.items():
            if not name.endswith(f".{ID_LEAF}"):
                shard.copy_(stored[name])
            elif not resumes_in(int(stored[name]), int(shard)):
                raise QATError(f"{folder} is of another grid: resume as its run was launched.")

        saved = torch.load(folder / self._files[1], map_location="cpu", weights_only=True)
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        for index, entries in saved["optimizer"]["state"].items():
            entries.update({name: _sharded_like(parameters[index], value) for name, value in entries.items()})
        self._optimizer.load_state_dict(saved["optimizer"])
        self._scheduler.load_state_dict(saved["scheduler"])
        return TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))

    def _shards(self) -> dict[str, Tensor]:
        return {name: local(tensor.detach()) for name, tensor in self._tensors.items()}


def _kinds(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, bool]]:
    """A frozen base is in float until it is calibrated, and copying codes into it would go unnoticed."""
    return {name: (tensor.shape, tensor.is_floating_point()) for name, tensor in tensors.items()}


def _require_files(folder: Path, *names: str) -> None:
    """Raises on every rank if any rank lacks one of its files."""
    for missing in ranks.gathered([name for name in names if not (folder / name).is_file()]):
        if missing:
            raise QATError(f"{folder} lacks {missing[0]}: restore the file, or remove that checkpoint.")


def _sharded_like(parameter: Tensor, value: Any) -> Any:
    """Turns this rank's shard of an optimizer moment back into a DTensor. Other state is returned as is."""
    if not (isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.ndim):
        return value
    local(moment := torch.empty_like(parameter, dtype=value.dtype)).copy_(value)
    return moment
