"""The one reader of the models and checkpoints that hf_qat saved.

It checks the files against their config, since transformers would fill what is missing with random numbers.
Which tensors stand for a quantized layer is for `tensors` to say.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_qat.errors import QATError
from hf_qat.grids.scheme import QuantizedWeight, Scheme
from hf_qat.integrations.private_names import keys_ignored_on_save, strict_fp32_modules
from hf_qat.layers.base import oriented
from hf_qat.layers.experts import split_experts
from hf_qat.layers.unquantized_parameters import is_rounded_on_saving
from hf_qat.serialization.classes import saved_skeleton
from hf_qat.serialization.folder import GET_AGAIN
from hf_qat.serialization.inventory import take_inventory
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.names import KeyMap, file_names, layer_of
from hf_qat.serialization.source import Source
from hf_qat.serialization.tensors import (
    BAND_ROWS,
    TIED_LEAF,
    damage_in,
    expected_shapes,
    stored_rows,
    unpack_layer,
)
from hf_qat.serialization.weight_files import WeightFiles

PIECE_SIZE = 1 << 23
"""About how many weights of an embedding table are read at once."""
Piece = QuantizedWeight | Tensor


class ModelReader:
    """Reads a saved model's tensors by the names that they have in `skeleton`, a model without weights.

    The skeleton may have another head than the model that was saved, or none, or lack its vision tower.
    """

    schemes: dict[str, Scheme]
    """The manifest's, for the layers that the skeleton has and under its names. So is `tied_to`."""

    def __init__(self, source: Source, manifest: Manifest, skeleton: PreTrainedModel) -> None:
        self.source, self.manifest, self.skeleton = source, manifest, skeleton
        modules, keys = dict(skeleton.named_modules()), KeyMap(skeleton)
        found = {name: name if name in modules else keys.module(name) for name in manifest.schemes}
        live = {name: each for name, each in found.items() if each}
        self.schemes = {live[name]: manifest.schemes[name] for name in live}
        self.tied_to = {live[user]: live[owner] for user, owner in manifest.tied_to.items() if user in live}
        # Noted now, since loading takes the weights away. A `Conv1D` or a convolution has two shapes.
        weights = {name: modules[name].get_parameter("weight") for name in self.schemes}
        self._module_shapes = {name: weight.shape for name, weight in weights.items()}
        self._matrix_shapes = {name: oriented(modules[name], each).shape for name, each in weights.items()}

        self._files, carried = WeightFiles(source.weight_files()), set(manifest.carried)
        self._require_present(manifest.carried, self._files.specs)
        places = KeyMap(skeleton, self.schemes).places(self._files.specs.keys() - carried)
        converted = {key for key, place in places.items() if place.is_converted}
        # Tensors that the skeleton lacks, or gets only by cutting and joining, keep their names in the files.
        self._set_aside = carried | converted
        self._made_by_conversion = {each for key in converted for each in places[key].keys}
        renamed = {key: place.keys[0] for key, place in places.items() if key not in converted}
        self._stored_as = {renamed.get(key, key): key for key in self._files.specs}
        self._specs: dict[str, dict[str, Tensor]] = {name: {} for name in self.schemes}
        for key, stored in self._stored_as.items():
            if key not in carried and (layer := layer_of(key, self.schemes)):
                self._specs[layer][key.removeprefix(f"{layer}.")] = self._files.specs[stored]

    def check_float_tensors(self) -> None:
        """Refuses files whose unquantized tensors are not exactly those of the skeleton."""
        layers, ties = self.manifest.schemes, self.skeleton.all_tied_weights_keys
        absent = {*ties, *keys_ignored_on_save(self.skeleton)} - self._stored_as.keys()
        expected = {
            key: tuple(tensor.shape)
            for key, tensor in self.skeleton.state_dict().items()
            if layer_of(key, layers) is None and key not in absent
        }
        self._check(expected, [key for key in self._stored_as if layer_of(key, layers) is None])

    def check_layer(self, name: str) -> dict[str, Tensor]:
        """Refuses files whose tensors for a quantized layer are wrong. Returns those on the meta device."""
        specs, prefix = self._specs[name], f"{name}."
        if name not in self.tied_to:
            shapes = self._module_shapes[name], self._matrix_shapes[name]
            expected = expected_shapes(*shapes, self.schemes[name], self.manifest, specs)
        else:
            expected = {TIED_LEAF: ()} if self.manifest.layout == "checkpoint" else {}
        self._check({prefix + leaf: expected[leaf] for leaf in expected}, [prefix + leaf for leaf in specs])
        return {leaf: specs[leaf] for leaf in expected}

    def layer_tensors(
        self, name: str, rows: slice | None = None, loaded: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The tensors that `unpack_layer` takes, with their values checked. `loaded` ones are not read."""
        tensors, bits = dict(loaded or {}), self.schemes[name].grid.bits
        for leaf, spec in self._specs[name].items():
            key = self._stored_as[f"{name}.{leaf}"]
            if leaf not in tensors:
                tensors[leaf] = self._files.read(key, stored_rows(leaf, spec.ndim, rows, bits))
            if damage := damage_in(leaf, tensors[leaf], self._matrix_shapes[name]):
                raise QATError(f"{self._files.file_of[key]} holds {damage} in {key}: {GET_AGAIN}")
        if self.manifest.layout == "checkpoint" and name not in self.tied_to:
            # A latent weight is stored in the shape that its module has.
            latent = tensors["weight"].reshape(-1, *self._module_shapes[name][1:])
            tensors["weight"] = oriented(self.skeleton.get_submodule(name), latent)
        return tensors

    def _check(self, expected: Mapping[str, tuple[int, ...]], found: Iterable[str]) -> None:
        """Refuses a tensor that is `expected` but missing or misshapen, or `found` but not expected."""
        self._require_present(expected.keys() - self._made_by_conversion, self._stored_as)
        for key in found:
            stored = self._stored_as[key]
            file, shape = self._files.file_of[stored], self._files.specs[stored].shape
            if key not in expected and key not in self._set_aside:
                raise QATError(f"{file} has the extra tensor {stored}: {GET_AGAIN}")
            if key in expected and key not in self._made_by_conversion and shape != expected[key]:
                raise QATError(
                    f"{file} holds {stored} in the shape {list(shape)}, where the config describes "
                    f"{list(expected[key])}: {GET_AGAIN}"
                )

    def _require_present(self, keys: Iterable[str], present: Mapping[str, object]) -> None:
        if missing := sorted(key for key in keys if key not in present):
            files = self._files.files
            place = files[0] if len(files) == 1 else Path(self.source.folder or "", "*.safetensors")
            raise QATError(f"{place} lacks {len(missing)} of its tensors, such as {missing[0]}: {GET_AGAIN}")


@dataclass(frozen=True)
class Entry:
    """One tensor of the float model that a saved model stands for."""

    name: str
    stored: str
    """Its name in the source's files, and so in an export that is a Hugging Face folder."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    """A `Conv1D`'s weight, and any that is quantized, is `[out, in]` here and in its pieces."""
    module_shape: tuple[int, ...]
    """The shape in which its module holds it."""
    scheme: Scheme | None = None
    is_conv1d: bool = False
    is_table: bool = False
    """Whether it is an embedding table or the language model's head."""

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def stored_module(self) -> str:
        return self.stored.rpartition(".")[0]

    def spans(self) -> list[slice | None]:
        """The rows of each piece; None is all. Only tables are cut: they dwarf the other tensors."""
        if not self.is_table:
            return [None]
        rows, width = self.shape
        step = BAND_ROWS * math.ceil(PIECE_SIZE / width / BAND_ROWS)
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


class SavedModel(ModelReader):
    """A saved model in its own architecture, checked whole and read a piece at a time, as exports need it."""

    def __init__(self, source: Source | Path, manifest: Manifest | None = None) -> None:
        """A `manifest` without schemes makes a float model readable too."""
        source = Source.open(source)
        manifest, skeleton = manifest or source.require_manifest(), saved_skeleton(source)
        if manifest.schemes.keys() - dict(skeleton.named_modules()).keys():  # quantized experts are apart
            split_experts(skeleton)
        super().__init__(source, manifest, skeleton)
        assert source.folder is not None
        self.folder, _ = source.folder, source.side_files  # which downloads them into the folder
        self.check_float_tensors()
        for name in self.schemes:
            self.check_layer(name)
        for key in list(skeleton.all_tied_weights_keys):  # loading unties a pair whose values differ
            if self._holds(key):
                del skeleton.all_tied_weights_keys[key]

    @cached_property
    def entries(self) -> list[Entry]:
        """The skeleton's tensors, but for those that are tied to another or are among `verbatim`."""
        inventory = take_inventory(self.skeleton, self.source, with_values=False)
        names = file_names(self.skeleton, inventory.names, self.schemes)
        state = self.skeleton.state_dict(keep_vars=True)
        return [self._entry(key, names[key], tensor) for key, tensor in state.items() if self._holds(key)]

    @cached_property
    def verbatim(self) -> list[Entry]:
        """The stored tensors that are not the skeleton's own, such as a block for speculative decoding."""
        specs = [(key, each) for key, each in self._files.specs.items() if key in self._set_aside]
        return [Entry(key, key, each.dtype, tuple(each.shape), tuple(each.shape)) for key, each in specs]

    def quantized(self, name: str, rows: slice | None = None) -> QuantizedWeight:
        """A layer's weight as `[out, in]`, or a band of its rows that starts at a multiple of `BAND_ROWS`."""
        name = self.tied_to.get(name, name)
        return unpack_layer(self.layer_tensors(name, rows), self.schemes[name], self.manifest.layout)

    def pieces(self, entry: Entry) -> Iterator[Piece]:
        """An entry's values, in the bands of rows that its `spans` give."""
        for rows in entry.spans():
            if entry.scheme is not None:
                yield self.quantized(entry.module, rows)
            else:
                tensor = self._files.read(self._stored_as[entry.name], rows).to(entry.dtype)
                yield tensor.T if entry.is_conv1d else tensor

    def _holds(self, key: str) -> bool:
        """Whether the files have values of its own for one of the skeleton's tensors."""
        if layer := layer_of(key, self.schemes):
            return layer not in self.tied_to
        return key in self._stored_as and key not in self._made_by_conversion

    def _entry(self, key: str, stored: str, tensor: Tensor) -> Entry:
        is_rounded = is_rounded_on_saving(key, tensor, strict_fp32_modules(self.skeleton))
        dtype = getattr(torch, self.manifest.dtype) if is_rounded else tensor.dtype
        shape = tuple(tensor.shape)
        name, _, leaf = key.rpartition(".")
        if leaf != "weight":
            return Entry(key, stored, dtype, shape, shape)
        module, scheme = self.skeleton.get_submodule(name), self.schemes.get(name)
        is_conv1d = isinstance(module, Conv1D)
        is_table = isinstance(module, nn.Embedding) or module is self.skeleton.get_output_embeddings()
        matrix = oriented(module, tensor) if scheme or is_conv1d else tensor
        return Entry(key, stored, dtype, tuple(matrix.shape), shape, scheme, is_conv1d, is_table)


def float_values(piece: Piece) -> Tensor:
    return piece.dequantize() if isinstance(piece, QuantizedWeight) else piece
