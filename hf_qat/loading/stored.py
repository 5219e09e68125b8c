"""Gets our own files through `from_pretrained`: placeholders go in before it, layers come out after."""

from collections.abc import Container, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from hf_qat.errors import QATError
from hf_qat.formats.folder import read_manifest
from hf_qat.formats.manifest import Manifest
from hf_qat.formats.tensors import placeholders, unpack_layer
from hf_qat.grid.quantize import QuantizedWeight
from hf_qat.layers.base import oriented


def manifest_beside(files: Sequence[str] | None) -> Manifest | None:
    """Read from the folder, because the caller may have put another quantization config in its place."""
    if files and (folder := Path(files[0]).parent).joinpath(CONFIG_NAME).is_file():
        return read_manifest(folder)
    return None


class StoredLayers:
    """The quantized layers of a saved model, under the names that they have in the model being loaded."""

    def __init__(self, model: PreTrainedModel, manifest: Manifest, files: Sequence[str]) -> None:
        self.model, self.layout = model, manifest.layout
        live = _live_names(model, manifest)
        self.schemes = {live[name]: scheme for name, scheme in manifest.schemes.items() if name in live}
        self.tied_to = {live[user]: live[owner] for user, owner in manifest.tied_to.items() if user in live}
        self._leaves: dict[str, list[str]] = {}
        self._stored_names = {name: stored for stored, name in live.items()}
        self._files = {key: file for file in files for key in _keys(file)}
        _require_complete(manifest, self._files, Path(files[0]).parent)

    def add_placeholders(self) -> None:
        for name, scheme in self.schemes.items():
            module = self.model.get_submodule(name)
            weight = module.get_parameter("weight")
            rows, width = oriented(module, weight).shape
            tensors = placeholders(rows, width, scheme, self.layout)
            if name in self.tied_to:
                tensors = {leaf: tensor for leaf, tensor in tensors.items() if leaf == "grid_bits"}
            elif self.layout == "checkpoint":
                tensors |= self._placeholders_of_mode(name)
            if self.layout != "checkpoint" or name in self.tied_to or "weight" in tensors:
                del module.weight
                self.model.all_tied_weights_keys.pop(f"{name}.weight", None)
                if "weight" not in tensors:
                    module.weight = weight.detach()  # on meta, for initialisers that expect a weight
            for leaf, tensor in tensors.items():
                module.register_buffer(leaf, tensor)
            self._leaves[name] = list(tensors)

    def take(self, name: str) -> dict[str, Tensor]:
        """Removes the loaded tensors from a layer, which is left without a weight."""
        module = self.model.get_submodule(name)
        tensors = {leaf: getattr(module, leaf).detach() for leaf in [*self._leaves[name], "weight"]}
        for leaf in tensors:
            delattr(module, leaf)
        # On a CPU they are views of the mapped file, whose pages would stay resident once they are read.
        tensors |= {leaf: self._read(name, leaf) for leaf in self._leaves[name] if tensors[leaf].is_cpu}
        if self.layout == "checkpoint":
            tensors["weight"] = oriented(module, tensors["weight"].flatten(1))
        return tensors

    def unpack(self, name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        return unpack_layer(tensors, self.schemes[name], self.layout)

    def set_weight(self, name: str, matrix: Tensor, dtype: torch.dtype) -> None:
        module = self.model.get_submodule(name)
        weight = oriented(module, matrix).to(dtype).contiguous()
        module.weight = nn.Parameter(weight, requires_grad=weight.is_floating_point())

    def owners(self) -> list[str]:
        return [name for name in self.schemes if name not in self.tied_to]

    def retie(self) -> None:
        """Points tied layers at their owners' float weights."""
        for user, owner in self.tied_to.items():
            self.take(user)
            self.model.get_submodule(user).weight = self.model.get_submodule(owner).weight
            self.model.all_tied_weights_keys[f"{user}.weight"] = f"{owner}.weight"

    def _placeholders_of_mode(self, name: str) -> dict[str, Tensor]:
        """For a frozen base and its update, if the checkpoint has them."""
        tensors = {}
        for leaf in ("weight", "lora_a", "lora_b"):
            if (key := f"{self._stored_names[name]}.{leaf}") in self._files:
                with safe_open(self._files[key], framework="pt") as file:
                    part = file.get_slice(key)
                    if leaf != "weight" or len(part.get_shape()) == 3:
                        tensors[leaf] = torch.empty(part.get_shape(), dtype=part[:1].dtype, device="meta")
        return tensors

    def _read(self, name: str, leaf: str) -> Tensor:
        key = f"{self._stored_names[name]}.{leaf}"
        with safe_open(self._files[key], framework="pt", backend="pread") as file:
            return file.get_tensor(key)


def _keys(file: str) -> list[str]:
    with safe_open(file, framework="pt") as tensors:
        return tensors.keys()


def _live_names(model: PreTrainedModel, manifest: Manifest) -> dict[str, str]:
    """A model saved with one head may be loaded with another, or with none."""
    modules = dict(model.named_modules())
    prefix = f"{model.base_model_prefix}."
    live = {}
    for name in manifest.schemes:
        for candidate in (name, name.removeprefix(prefix), prefix + name):
            if candidate in modules:
                live[name] = candidate
                break
    return live


def _require_complete(manifest: Manifest, stored: Container[str], folder: Path) -> None:
    """Transformers would fill a missing tensor with whatever is in memory."""
    missing: list[str] = []
    has_update = manifest.settings.get("train_mode") == "lora"
    for name, scheme in manifest.schemes.items():
        if name not in manifest.tied_to:
            leaves = list(placeholders(1, 1, scheme, manifest.layout))
            leaves += ["weight"] if manifest.layout == "checkpoint" else []
            leaves += ["lora_a", "lora_b"] if manifest.layout == "checkpoint" and has_update else []
            missing += [f"{name}.{leaf}" for leaf in leaves if f"{name}.{leaf}" not in stored]
    if missing:
        raise QATError(
            f"{folder} lacks {len(missing)} of its tensors, such as {missing[0]}: "
            "copy or download the model again."
        )
