"""Gets our own files through `from_pretrained`: placeholders go in before it, layers come out after."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.formats.composite import skeleton_of
from hf_qat.formats.headers import Headers
from hf_qat.formats.manifest import Manifest
from hf_qat.formats.names import KeyMap
from hf_qat.formats.source import Source
from hf_qat.formats.tensors import placeholders, unpack_layer
from hf_qat.grid.quantize import QuantizedWeight
from hf_qat.layers.base import as_stock, oriented
from hf_qat.layers.experts import find_experts, fuse_experts


class StoredLayers:
    """The quantized layers of a saved model, under the names that they have in the model being loaded."""

    def __init__(
        self,
        model: PreTrainedModel,
        source: Source,
        is_skipped: Callable[[str], bool] | None = None,
    ) -> None:
        manifest, files = source.require_manifest(), list(map(str, source.weight_files()))
        self.model, self.layout = model, manifest.layout
        names = _live_names(model, manifest)
        live = {stored: name for stored, name in names.items() if not (is_skipped and is_skipped(name))}
        self.schemes = {live[name]: scheme for name, scheme in manifest.schemes.items() if name in live}
        self.tied_to = {live[user]: live[owner] for user, owner in manifest.tied_to.items() if user in live}
        self._leaves: dict[str, list[str]] = {}
        self._headers, self._shapes = Headers(files), dict[str, tuple[int, int]]()
        self._headers.rename(KeyMap(model, names.values()), set(manifest.carried))
        self._files, self._has_update = self._headers.files, manifest.settings.get("train_mode") == "lora"
        self._source, self._shapes_in_memory = source, _shapes(model)
        saved_as = (model.config.architectures or [None])[0]
        try:
            if (
                saved_as == type(model).__name__
            ):  # under another head, tensors may rightly be missing or extra
                self._check_float_tensors(manifest)
        except QATError:
            if not self._is_reshaped():  # as by `num_labels`, where transformers has the say
                raise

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
            self._check_layer(name, tensors, weight)
            self._shapes[name] = rows, width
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
        tensors |= {
            leaf: self._headers.read(f"{name}.{leaf}") for leaf in self._leaves[name] if tensors[leaf].is_cpu
        }
        self._headers.check_values(name, tensors, self._shapes[name])
        if self.layout == "checkpoint":
            is_wrapped = "weight" in self._leaves[name]
            tensors["weight"] = oriented(
                module, tensors["weight"].squeeze(-1) if is_wrapped else tensors["weight"]
            )
        return tensors

    def unpack(self, name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        return unpack_layer(tensors, self.schemes[name], self.layout)

    def set_weight(self, name: str, matrix: Tensor, dtype: torch.dtype) -> None:
        module = self.model.get_submodule(name)
        weight = as_stock(module, matrix).to(dtype).contiguous()
        module.weight = nn.Parameter(weight, requires_grad=weight.is_floating_point())

    def owners(self) -> list[str]:
        return [name for name in self.schemes if name not in self.tied_to]

    def retie(self) -> None:
        """Points tied layers at their owners' float weights."""
        for user, owner in self.tied_to.items():
            self.take(user)
            self.model.get_submodule(user).weight = self.model.get_submodule(owner).weight
            self.model.all_tied_weights_keys[f"{user}.weight"] = f"{owner}.weight"

    def _check_layer(self, name: str, tensors: dict[str, Tensor], weight: Tensor) -> None:
        expected = dict(tensors)
        if self.layout == "checkpoint" and name not in self.tied_to:
            update = dict.fromkeys(["lora_a", "lora_b"] if self._has_update else [], weight)
            expected = {"weight": weight, **update, **tensors}
        prefix = f"{name}."
        try:
            self._headers.require({prefix + leaf: tensor for leaf, tensor in expected.items()})
        except QATError as error:
            if self._is_reshaped():
                raise QATError(
                    f"The config that was given changes the shape of the quantized {name}: load the model as "
                    "it was saved, or change the float model and quantize that."
                ) from error
            raise
        known = {*expected, "bias"}
        self._headers.refuse(
            [key for key in self._leaves_of[prefix] if key.removeprefix(prefix) not in known]
        )

    def _is_reshaped(self) -> bool:
        """Whether the caller's config gives other tensors than the saved config does."""
        saved = skeleton_of(self._source.config(), self.model)
        if saved is not None and not find_experts(self.model):
            fuse_experts(saved)
        return (
            type(saved) is type(self.model) and saved is not None and _shapes(saved) != self._shapes_in_memory
        )

    @cached_property
    def _leaves_of(self) -> dict[str, list[str]]:
        keys = defaultdict(list)
        for key in self._files:
            keys[key.rpartition(".")[0] + "."].append(key)
        return keys

    def _check_float_tensors(self, manifest: Manifest) -> None:
        def is_float(key: str) -> bool:
            module, _, leaf = key.rpartition(".")
            return module not in manifest.schemes or leaf == "bias"

        state = {key: tensor for key, tensor in self.model.state_dict().items() if is_float(key)}
        optional = {*self.model.all_tied_weights_keys, *(self.model._keys_to_ignore_on_save or ())}
        self._headers.require(
            {k: tensor for k, tensor in state.items() if k in self._files or k not in optional}
        )
        self._headers.refuse([key for key in self._files if is_float(key) and key not in state])

    def _placeholders_of_mode(self, name: str) -> dict[str, Tensor]:
        """For a weight with the extra dimension, and for a low-rank update, if the checkpoint has them."""
        tensors = {}
        for leaf in ("weight", "lora_a", "lora_b"):
            if (key := f"{name}.{leaf}") in self._files:
                with safe_open(self._files[key], framework="pt") as file:
                    part = file.get_slice(self._headers.stored[key])
                    if leaf != "weight" or len(part.get_shape()) > self.model.get_submodule(name).weight.ndim:
                        tensors[leaf] = torch.empty(part.get_shape(), dtype=part[:1].dtype, device="meta")
        return tensors


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def _live_names(model: PreTrainedModel, manifest: Manifest) -> dict[str, str]:
    """A model saved with one head may be loaded with another, with none, or without its towers."""
    modules, keys = dict(model.named_modules()), KeyMap(model)
    live = {name: name if name in modules else keys.module(name) for name in manifest.schemes}
    return {name: found for name, found in live.items() if found}
