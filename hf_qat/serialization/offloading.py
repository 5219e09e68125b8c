"""Where offloaded blocks lie: in the host's memory, or in scratch files, from which a run also resumes."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.layers.base import find_blocks, find_layers
from hf_qat.layers.offloading import is_offloaded, offload_to
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.serialization.atomic import atomic_file

_REST = "rest"


class HostBlocks:
    """Blocks in the host's memory. Pinning it is slow, and pays only for blocks that are read often."""

    def __init__(self, is_pinned: bool = False) -> None:
        self._is_pinned = is_pinned
        self._blocks: dict[str, tuple[dict[str, Tensor], list[str]]] = {}

    def write(self, name: str, block: nn.Module) -> None:
        tensors = {key: tensor.detach().cpu() for key, tensor in _state(block).items()}
        pinned = {key: tensor.pin_memory() for key, tensor in tensors.items() if self._is_pinned}
        self._blocks[name] = pinned or tensors, _calibrated(block)

    def offload(self, name: str, block: nn.Module) -> None:
        """Hands what was written under `name` to a block, which from now on reads it whenever it runs."""
        tensors, calibrated = self._blocks.pop(name)
        for key, buffer in block.named_buffers():
            buffer.data = tensors[key].to(buffer.device)
        _mark(block, calibrated)
        offload_to(block, tensors.copy)

    def set_aside(self, name: str, block: nn.Module) -> None:
        self.write(name, block)
        self.offload(name, block)


class OffloadFolder:
    """A file for each block, which all ranks must see. It holds latent weights, and is no saved model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, name: str, module: nn.Module, only: Mapping[str, Tensor] | None = None) -> None:
        """Saves a module, or `only` these of its tensors, from this rank alone."""
        live = _state(module) if only is None else only
        contiguous = {key: tensor.detach().contiguous() for key, tensor in live.items()}
        with atomic_file(self._file(name)) as draft:
            save_file(contiguous, draft, {"calibrated": json.dumps(_calibrated(module))})

    def offload(self, name: str, block: nn.Module) -> None:
        """Offloads a block: from now on it reads its parameters from its file whenever it runs."""
        self._load(name, block, only=dict(block.named_buffers()))
        offload_to(block, partial(load_file, self._file(name)))

    def set_aside(self, name: str, block: nn.Module) -> None:
        self.write(name, block)
        self.offload(name, block)

    def keep(self, name: str, block: nn.Module) -> None:
        """Saves a block that is the same on all ranks, each of which calls."""
        if ranks.is_first():
            self.write(name, block)
        ranks.wait()
        if is_offloaded(block):
            self.offload(name, block)

    def restore(self, name: str, block: nn.Module) -> bool:
        """Loads a block, and returns whether an earlier run had saved it. Every rank calls."""
        if not all(ranks.gathered(self._file(name).is_file())):
            return False
        self._load(name, block)
        if is_offloaded(block):
            self.offload(name, block)
        return True

    def complete(self, model: nn.Module) -> None:
        """Completes the folder: the unsaved blocks, the parameters outside the blocks, and all buffers."""
        if ranks.is_first():
            blocks = find_blocks(model)
            for name, block in blocks.items():
                if not (self._file(name).is_file() or is_offloaded(block)):
                    self.write(name, block)
            in_blocks = {id(each) for block in blocks.values() for each in block.parameters()}
            outside = {name: each for name, each in model.named_parameters() if id(each) not in in_blocks}
            self.write(_REST, model, {**outside, **dict(model.named_buffers())})
        ranks.wait()

    def restore_all(self, model: nn.Module) -> bool:
        """Loads the whole model, and returns whether an earlier run had completed the folder."""
        if not all(ranks.gathered(self._file(_REST).is_file())):
            return False
        for name, block in find_blocks(model).items():
            if not is_offloaded(block):
                self._load(name, block)
            elif self._file(name).is_file():
                self.offload(name, block)
        self._load(_REST, model)
        return True

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def _load(self, name: str, module: nn.Module, only: Mapping[str, Tensor] | None = None) -> None:
        live = _state(module) if only is None else only
        with safe_open(self._file(name), framework="pt") as file:
            for key in live.keys() & file.keys():
                live[key].data = file.get_tensor(key).to(live[key].device, copy=True)
            _mark(module, json.loads(file.metadata()["calibrated"]))


def _calibrated(module: nn.Module) -> list[str]:
    return [key for key, layer in find_layers(module, TrainableLayer).items() if layer.calibrated]


def _mark(module: nn.Module, calibrated: list[str]) -> None:
    names = set(calibrated)
    for key, layer in find_layers(module, TrainableLayer).items():
        layer.calibrated = key in names


def _state(module: nn.Module) -> dict[str, Tensor]:
    """Unlike a state dict, it has the live tensors, and the buffers that are not persistent."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
