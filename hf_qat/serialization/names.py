"""Tensor names in files and in memory. Transformers renames tensors as it loads them, and servers do not."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from hf_qat.integrations.private_names import with_weight_conversions
from hf_qat.layers.base import QuantizedLayer, find_layers
from hf_qat.layers.experts import fused_parts, fused_tensor, merges_experts
from hf_qat.serialization.tensors import CODES_LEAVES


@dataclass(frozen=True)
class Place:
    """The tensors in memory that a file's tensor is loaded into."""

    keys: tuple[str, ...]
    is_converted: bool = False
    """Whether it is cut, joined or transposed on the way."""
    is_taken_for_packed: bool = False
    """Whether transformers, in compressed-tensors files, can do that only to a packed weight."""


class _Keys:
    """Stands in for a state dict in transformers' renaming. A quantized layer may have any tensor."""

    def __init__(self, keys: Iterable[str], layers: Iterable[str]) -> None:
        self._keys, self._layers = set(keys), set(layers)

    def get(self, key: str) -> bool | None:
        return key in self._keys or key.rpartition(".")[0] in self._layers or None


class KeyMap:
    """Says where `from_pretrained` puts each tensor of a file, without loading any."""

    def __init__(
        self, model: PreTrainedModel, layers: Iterable[str] = (), conversions: Sequence[Any] | None = None
    ) -> None:
        """`layers` are those that the file holds quantized. `conversions` replace the architecture's own."""
        conversions = copy.deepcopy(conversions) if conversions else get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._unmerging = [each for each in self._converters if not merges_experts(each)]
        self._prefix, self._fused = model.base_model_prefix, fused_parts(model)
        self._known: Any = _Keys([*_live_keys(model), *self._fused], layers)

    def place(self, key: str, may_change_prefix: bool = True) -> Place | None:
        """Where a file's tensor goes. None if the model has no use for it."""
        prefix = self._prefix if may_change_prefix else None
        for steps in (self._renamings, self._unmerging), (self._renamings, self._converters), ([], []):
            name, pattern = rename_source_key(key, *steps, prefix, self._known)
            if not self._known.get(name):
                continue
            if pattern is None and name not in self._fused:
                return Place((name,))
            converter = next((each for each in steps[1] if pattern in each.source_patterns), None)
            targets = converter.target_patterns if converter else [name]
            names = [name.replace(targets[0], target) for target in targets]
            keys = tuple(part for each in names for part in self._fused.get(each, [each]))
            return Place(keys, True, bool(pattern and pattern.endswith(".weight")))
        return None

    def places(self, keys: Iterable[str], may_change_prefix: bool = True) -> dict[str, Place]:
        """The place of each key that has one, in loading order, on which some renamings depend."""
        found = {key: self.place(key, may_change_prefix) for key in sorted(keys, key=dot_natural_key)}
        return {key: place for key, place in found.items() if place}

    def module(self, name: str) -> str | None:
        """The name in memory of a module that the files name so. None if it is absent or converted."""
        place = self.place(f"{name}.weight")
        return place.keys[0].removesuffix(".weight") if place and not place.is_converted else None


def _live_keys(model: nn.Module) -> list[str]:
    """The keys of the float model: a quantized layer has only a weight and a bias."""
    layers = find_layers(model, QuantizedLayer)
    keys = [key for key in model.state_dict() if layer_of(key, layers) is None]
    return keys + [f"{name}.weight" for name in layers]


def layer_of(key: str, layers: Collection[str]) -> str | None:
    """The quantized layer whose weight this tensor helps to describe."""
    module, _, leaf = key.rpartition(".")
    module = module.removesuffix(".packed")
    return module if module in layers and leaf != "bias" else None


def file_names(model: PreTrainedModel, given: Mapping[str, str], layers: Collection[str]) -> dict[str, str]:
    """The name in a file for each key of the float model: the `given` one, or one that fits in beside those.

    A name is taken only if transformers would load the tensor from it.
    """
    keys, prefixes = KeyMap(model, layers), _prefixes(given)
    # As transformers saves a model that it has built and not loaded.
    usual = [
        each.reverse_transform()
        for each in reversed(get_model_conversion_mapping(model, add_legacy=False))
        if isinstance(each, WeightRenaming) and not isinstance(each, PrefixChange)
    ]

    def candidates(key: str) -> Iterator[str]:
        if key in given:
            yield given[key]
        parts = key.split(".")
        for cut in reversed(range(len(parts))):
            if (prefix := prefixes.get(tuple(parts[:cut]))) is not None:
                yield ".".join([*prefix, *parts[cut:]])
        yield rename_source_key(key, usual, [])[0]

    def is_loaded(name: str, key: str) -> bool:
        if layer_of(key, layers) is None:
            return keys.place(name) == Place((key,))
        stored, live = name.removesuffix("weight"), key.removesuffix("weight")
        return name.endswith(".weight") and all(
            keys.place(stored + leaf) == Place((live + leaf,)) for leaf in CODES_LEAVES
        )

    return {
        key: next((name for name in candidates(key) if name == key or is_loaded(name, key)), key)
        for key in sorted(_live_keys(model), key=dot_natural_key)
    }


def unconverted(
    model: PreTrainedModel, tensors: Mapping[str, Tensor], places: Mapping[str, Place]
) -> Iterator[tuple[Place, dict[str, Tensor]]]:
    """Undoes the cutting and joining of float `tensors`. Gives the source's tensors for each place."""
    fused = {part: whole for whole, parts in fused_parts(model).items() for part in parts}
    if not tensors.keys() >= fused.keys():  # loading splits all experts or none
        tensors = {key: tensor for key, tensor in tensors.items() if key not in fused}
    groups: dict[Place, list[str]] = {}
    for key, place in places.items():
        if place.is_converted and all(each in tensors for each in place.keys):
            groups.setdefault(place, []).append(key)
    conversions = get_model_conversion_mapping(model, add_legacy=False) if groups else []
    view = with_weight_conversions(model, conversions)
    for place, keys in groups.items():
        loaded = dict.fromkeys(fused.get(key, key) for key in place.keys)
        parts = revert_weight_conversion(
            view,
            {key: tensors[key] if key in tensors else fused_tensor(model, key, tensors) for key in loaded},
        )
        # The library's names may differ from the source's in what all of the parts share.
        ours, theirs = sorted(parts, key=dot_natural_key), sorted(keys, key=dot_natural_key)
        if len(ours) == len(theirs):
            pairs = zip(theirs, ours, strict=True)
            yield place, {key: parts[name].contiguous().clone() for key, name in pairs}


def _prefixes(names: Mapping[str, str]) -> dict[tuple[str, ...], tuple[str, ...]]:
    """What becomes of each leading part of a key, wherever the rest stays as it is."""
    prefixes: dict[tuple[str, ...], tuple[str, ...]] = {}
    for key, name in names.items():
        ours, theirs = tuple(key.split(".")), tuple(name.split("."))
        while ours and theirs and ours[-1] == theirs[-1]:
            ours, theirs = ours[:-1], theirs[:-1]
            prefixes.setdefault(ours, theirs)
    return prefixes
