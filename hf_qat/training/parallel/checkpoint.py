"""Checkpoints in which each process writes, and reads back, only what it holds."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.formats.folder import give_usual_permissions, writing_to
from hf_qat.training.parallel.placement import Placement, local

LAYOUT_NAME = "layout.json"
_VERSION = 1


class Shards:
    def __init__(self, model: nn.Module, placement: Placement, optimizer: Any, scheduler: Any) -> None:
        self._placement, self._optimizer, self._scheduler = placement, optimizer, scheduler
        self._tensors: dict[str, Tensor] = {**placement.parameters, **dict(model.named_buffers())}
        kind = {"kind": type(placement).__name__, "processes": ranks.count(), "replicas": placement.replicas}
        self._layout = {"format_version": _VERSION, **kind}

    def write(self, folder: Path, state: TrainerState) -> None:
        """The Trainer's state comes last, and marks the checkpoint as whole."""
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if ranks.gathered(self._placement.part).index(self._placement.part) == ranks.index():
                weights, moments = self._files(folder)
                save_file(
                    {name: local(each.detach()).contiguous() for name, each in self._tensors.items()}, weights
                )
                give_usual_permissions(weights)
                optimizer = tree_map_only(DTensor, local, self._optimizer.state_dict())
                with moments.open("wb") as file:
                    torch.save({"optimizer": optimizer, "scheduler": self._scheduler.state_dict()}, file)
            ranks.wait()
            if ranks.is_first():
                (folder / LAYOUT_NAME).write_text(json.dumps(self._layout))
                state.save_to_json(str(folder / TRAINER_STATE_NAME))

    @torch.no_grad()
    def read(self, folder: Path) -> TrainerState:
        found = json.loads((folder / LAYOUT_NAME).read_text())
        weights, moments = self._files(folder)
        stored = load_file(weights) if found == self._layout else {}
        shapes = {name: local(each).shape for name, each in self._tensors.items()}
        if {name: each.shape for name, each in stored.items()} != shapes:
            raise QATError(
                f"{folder} is of another model or layout ({found}): resume as its run was launched."
            )
        for name, tensor in self._tensors.items():
            local(tensor).copy_(stored[name])

        saved = torch.load(moments, map_location="cpu", weights_only=True)
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        for index, entries in saved["optimizer"]["state"].items():
            entries.update({name: _like(parameters[index], value) for name, value in entries.items()})
        self._optimizer.load_state_dict(saved["optimizer"])
        self._scheduler.load_state_dict(saved["scheduler"])
        return TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))

    def _files(self, folder: Path) -> tuple[Path, Path]:
        part = self._placement.part
        return folder / f"part-{part}.safetensors", folder / f"optimizer-{part}.pt"


def _like(parameter: Tensor, value: Any) -> Any:
    if not (isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.ndim):
        return value
    layout: dict[str, Any] = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(
        value.to(parameter.device), parameter.device_mesh, parameter.placements, **layout
    )
