"""A saved model, read a piece at a time, so that an export never holds it whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_qat.errors import QATError
from hf_qat.formats.classes import load_config, saved_class
from hf_qat.formats.headers import Headers
from hf_qat.formats.inventory import stored_tensors, take_inventory
from hf_qat.formats.manifest import Manifest
from hf_qat.formats.names import KeyMap, file_names
from hf_qat.formats.source import Source
from hf_qat.formats.tensors import placeholders, unpack_layer
from hf_qat.grid.packing import packed_width
from hf_qat.grid.quantize import QuantizedWeight
from hf_qat.grid.scheme import Scheme
from hf_qat.layers.base import oriented
from hf_qat.layers.leftovers import is_rounded_on_saving

PIECE_SIZE = 1 << 23
Piece = QuantizedWeight | Tensor


@dataclass(frozen=True)
class Entry:
    """One tensor of the float model."""

    name: str
    shape: tuple[int, ...]
    """A `Conv1D`'s weight, and any that is quantized, is `[out, in]` here and in its pieces."""
    stock_shape: tuple[int, ...]
    dtype: torch.dtype
    scheme: Scheme | None
    is_conv1d: bool
    is_table: bool
    stored: str
    """Its name in the source, and so in an export that is a Hugging Face folder."""

    @property
    def stored_module(self) -> str:
        return self.stored.rpartition(".")[0]

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def spans(self) -> list[slice | None]:
        """The rows of each piece; None is all. Only tables are cut: they dwarf the other tensors."""
        if not self.is_table:
            return [None]
        rows, width = self.shape
        step = 32 * math.ceil(PIECE_SIZE / width / 32)  # zero points are packed 32 rows to a run of words
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


class SavedModel:
    def __init__(self, source: Source | Path, manifest: Manifest) -> None:
        self.source, self.manifest = Source.open(source), manifest
        assert self.source.folder is not None
        self.folder, self.skeleton = self.source.folder, skeleton_of(self.source)
        files = self.source.weight_files()
        self.source.side_files  # noqa: B018 (for the download)
        headers = Headers(list(map(str, files)))
        headers.rename(KeyMap(self.skeleton, manifest.schemes), set(manifest.carried))
        self._files, self._shapes, self._stored = headers.files, headers.shapes, headers.stored
        inventory = take_inventory(self.skeleton, self.source, with_values=False)
        self._names = file_names(self.skeleton, inventory.names, manifest.schemes)
        ties = self.skeleton.all_tied_weights_keys
        for name in list(ties):  # loading unties a pair whose values differ
            if name in self._files or f"{name}_scale" in self._files:
                del ties[name]
        state = self.skeleton.state_dict(keep_vars=True)
        absent = {*ties, *(key for keys in headers.converted.values() for key in keys)}
        self.entries = [self._entry(name, tensor) for name, tensor in state.items() if name not in absent]
        self.verbatim = [
            Entry(key, tuple(each.shape), tuple(each.shape), each.dtype, None, False, False, key)
            for key, each in stored_tensors(files).items()
            if key in headers.aside
        ]
        """The stored tensors that are not the skeleton's own, such as a block for speculative decoding."""
        for entry in self.entries:
            self._require_stored(entry)

    def pieces(self, entry: Entry) -> Iterator[Piece]:
        return (self._piece(entry, rows) for rows in entry.spans())

    def _piece(self, entry: Entry, rows: slice | None) -> Piece:
        if entry.scheme is None:
            tensor = self._read(entry.name, rows).to(entry.dtype)
            return tensor.T if entry.is_conv1d else tensor
        layout, tensors = self.manifest.layout, {}
        for leaf in self._leaves(entry):
            key = f"{entry.module}.{leaf}"
            if rows is None or leaf in ("grid_bits", "lora_a"):
                tensors[leaf] = self._read(key, None)
            elif leaf == "weight_shape":
                tensors[leaf] = torch.tensor([rows.stop - rows.start, entry.shape[1]])
            elif leaf == "weight_zero_point":
                words = (packed_width(row, entry.scheme.bits) for row in (rows.start, rows.stop))
                tensors[leaf] = self._read(key, slice(*words))
            else:
                tensors[leaf] = self._read(key, rows)
        if layout == "checkpoint":
            base = tensors["weight"].flatten(1)
            tensors["weight"] = base.T if entry.is_conv1d else base
        return unpack_layer(tensors, entry.scheme, layout)

    def _read(self, key: str, rows: slice | None) -> Tensor:
        return read_rows(self._files[key], self._stored[key], rows)

    def _entry(self, name: str, tensor: Tensor) -> Entry:
        module_name, _, leaf = name.rpartition(".")
        module = self.skeleton.get_submodule(module_name) if leaf == "weight" else None
        is_conv1d = isinstance(module, Conv1D)
        is_head = module is not None and module is self.skeleton.get_output_embeddings()
        is_rounded = is_rounded_on_saving(name, tensor, self.skeleton._keep_in_fp32_modules_strict or ())
        scheme = None if module is None else self.manifest.schemes.get(module_name)
        return Entry(
            name,
            tuple(
                (oriented(module, tensor) if module is not None and (scheme or is_conv1d) else tensor).shape
            ),
            tuple(tensor.shape),
            getattr(torch, self.manifest.dtype) if is_rounded else tensor.dtype,
            scheme,
            is_conv1d,
            is_head or isinstance(module, nn.Embedding),
            self._names[name],
        )

    def _leaves(self, entry: Entry) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that stand for an entry in the files."""
        if entry.scheme is None:
            return {entry.name.rpartition(".")[2]: entry.stock_shape}
        rows, width = entry.shape
        tensors = placeholders(rows, width, entry.scheme, self.manifest.layout)
        shapes = {leaf: tuple(tensor.shape) for leaf, tensor in tensors.items()}
        if self.manifest.layout == "checkpoint":
            is_wrapped = self._shapes.get(entry.name) == (*entry.stock_shape, 1)
            shapes["weight"] = (*entry.stock_shape, 1) if is_wrapped else entry.stock_shape
            if self.manifest.settings.get("train_mode") == "lora":
                rank = self.manifest.settings["lora_rank"]
                shapes |= {"lora_a": (rank, width), "lora_b": (rows, rank)}
        return shapes

    def _require_stored(self, entry: Entry) -> None:
        for leaf, shape in self._leaves(entry).items():
            if self._shapes.get(key := f"{entry.module}.{leaf}".lstrip(".")) != shape:
                raise QATError(
                    f"{self.folder} lacks the tensor {key} of shape {list(shape)} that its config describes: "
                    "copy or download the model again."
                )


def read_rows(file: str | Path, key: str, rows: slice | None) -> Tensor:
    """The file is mapped anew for each read, so that the pages of earlier ones leave memory."""
    with safe_open(file, framework="pt") as tensors:
        return (tensors.get_tensor(key) if rows is None else tensors.get_slice(key)[rows]).clone()


def float_values(piece: Piece) -> Tensor:
    return piece.dequantize() if isinstance(piece, QuantizedWeight) else piece


def skeleton_of(source: Source) -> PreTrainedModel:
    config = load_config(source)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return saved_class(source, config)._from_config(config, dtype=torch.float32)
