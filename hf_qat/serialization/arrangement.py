"""Arranges a model's tensors for its files as the source had them, and accounts for each of the source's."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.activations import DYNAMIC
from hf_qat.integrations.private_names import keys_ignored_on_save
from hf_qat.layers.experts import find_experts
from hf_qat.layers.roles import OTHER_MODALITY
from hf_qat.layers.shards import empty_like
from hf_qat.serialization.classes import skeleton_of
from hf_qat.serialization.inventory import Inventory
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.names import KeyMap, Place, file_names, layer_of, unconverted
from hf_qat.serialization.weight_files import WeightFiles


class Arrangement:
    """The tensors to save under their names in the files, with the manifest that describes them."""

    tensors: dict[str, Tensor]
    architecture: PreTrainedModel
    """The model that the saved config describes. The manifest has the names of its modules."""

    def __init__(
        self,
        model: PreTrainedModel,
        inventory: Inventory,
        manifest: Manifest,
        tensors: dict[str, Tensor],
        as_source: bool,
    ) -> None:
        """`tensors` have the names in memory, and keep them unless `as_source`."""
        self._model, self._inventory = model, inventory
        self._names = file_names(model, inventory.names, manifest.schemes) if as_source else {}
        self.tensors, self._holders = dict(inventory.carried), dict[str, list[str]]()
        floats = {key: each for key, each in tensors.items() if layer_of(key, manifest.schemes) is None}
        for place, parts in unconverted(model, floats, _to_undo(inventory, manifest) if as_source else {}):
            self.tensors |= parts
            self._holders |= {key: list(parts) for key in place.keys}
        for key in [key for key in tensors if key not in self._holders]:
            layer, leaf = layer_of(key, manifest.schemes), key.rpartition(".")[2]
            name = f"{self.module_name(layer)}.{leaf}" if layer else self._names.get(key, key)
            self.tensors[name] = tensors[key]
            self._holders.setdefault(f"{layer}.weight" if layer else key, []).append(name)
        self._ties = {**model.all_tied_weights_keys}
        self._ties |= {f"{user}.weight": f"{owner}.weight" for user, owner in manifest.tied_to.items()}

        self.composite, self.architecture = inventory.composite if as_source else None, model
        if self.composite:
            config = self.composite.config_with(json.loads(model.config.to_json_string()))
            self.architecture = skeleton_of(config, model) or model
            manifest = self._for_architecture(manifest)
        places = KeyMap(self.architecture, manifest.schemes).places(self.tensors)
        carried = [key for key in inventory.carried if key not in places or not self.composite]
        if stub := _stub_key(self.architecture, manifest):
            self.tensors[stub] = torch.empty(0)
            carried.append(stub)
        unmodelled = {*carried, *(key for key, place in places.items() if place.is_converted)}
        self.unmodelled_matrices = [k for k, t in self.tensors.items() if k in unmodelled and t.ndim > 1]
        is_plain = not carried and all(places.get(key) == Place((key,)) for key in self.tensors)
        is_plain &= all(scheme.activations != DYNAMIC for scheme in manifest.schemes.values())
        dropped = {"dropped": inventory.dropped} if inventory.dropped else {}
        self.manifest = replace(
            manifest,
            version=1 if is_plain and manifest.layout != "checkpoint" else 2,
            carried=carried,
            settings=manifest.settings | dropped,
        )

    def module_name(self, name: str) -> str:
        """What the files call a module of the architecture."""
        return self._names.get(f"{name}.weight", f"{name}.weight").rpartition(".")[0]

    def require_written(self, folder: Path) -> None:
        """Raises unless each tensor of the source is in the files, or is listed as dropped."""
        written = WeightFiles(folder.glob("*.safetensors")).specs
        saved = {key for key, names in self._holders.items() if all(name in written for name in names)}
        saved |= {user for user, owner in self._ties.items() if owner in saved}
        saved |= set(keys_ignored_on_save(self._model))
        lost = [name for name, place in self._inventory.places.items() if not saved.issuperset(place.keys)]
        # A part may have been removed along with its config.
        if lost and (needed := list(KeyMap(empty_like(self._model)).places(lost))):
            raise QATError(
                f"The model no longer has {needed[0]} of its source ({len(needed)} tensors in all), "
                "though its config describes it: put it back, or change the config to match."
            )
        if key := next((key for key in self._inventory.carried if key not in written), None):
            raise QATError(f"{key} of the source was not written: take it out of _keys_to_ignore_on_save.")

    def _for_architecture(self, manifest: Manifest) -> Manifest:
        """Puts the whole model's names in the place of the language model's, here and in the manifest."""
        keys = KeyMap(self.architecture)
        whole = {key: place.keys[0] for key, name in self._names.items() if (place := keys.place(name))}
        towers = {name: place.keys for name, place in keys.places(self._inventory.carried).items()}
        self._names = {whole.get(key, key): name for key, name in self._names.items()}
        self._names |= {own[0]: name for name, own in towers.items()}
        matrices = [key for name, own in towers.items() for key in own if self.tensors[name].ndim > 1]
        return replace(
            manifest,
            schemes={_moved(name, whole): scheme for name, scheme in manifest.schemes.items()},
            tied_to={_moved(user, whole): _moved(owner, whole) for user, owner in manifest.tied_to.items()},
            left_in_float={_moved(name, whole): reason for name, reason in manifest.left_in_float.items()}
            | {key.removesuffix(".weight"): OTHER_MODALITY for key in matrices},
        )


def _to_undo(inventory: Inventory, manifest: Manifest) -> dict[str, Place]:
    """The source's tensors that may be cut and joined as it had them.

    A layer that stock transformers could not read so keeps its name in memory.
    """
    if not manifest.is_compressed_tensors:
        return inventory.places
    unread = {key.rpartition(".")[0] for key, place in inventory.places.items() if place.is_taken_for_packed}
    return {key: place for key, place in inventory.places.items() if key.rpartition(".")[0] not in unread}


def _stub_key(model: PreTrainedModel, manifest: Manifest) -> str | None:
    """Where an empty tensor must make loading fail without our package, since no quantized layer would.

    Transformers passes over experts that it reads only fused, and leaves random ones in their place.
    """
    unread = {name: each for name, each in find_experts(model).items() if not each.fused[0].is_stock}
    if all(name.startswith(tuple(f"{mixture}." for mixture in unread)) for name in manifest.schemes):
        return next((f"{name}.{each.fused[0].name}" for name, each in unread.items()), None)
    return None


def _moved(name: str, keys: Mapping[str, str]) -> str:
    """The new name of a parameter or a module."""
    return keys.get(name) or keys.get(f"{name}.weight", name).removesuffix(".weight")
