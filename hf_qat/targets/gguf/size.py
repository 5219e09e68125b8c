"""The size of a model's GGUF file, known from shapes alone, before any training."""

from collections.abc import Mapping

import torch
from transformers import PreTrainedModel

from hf_qat.grids.grid import Grid
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.base import oriented
from hf_qat.log import silenced
from hf_qat.serialization.reader import Entry
from hf_qat.serialization.source import Source
from hf_qat.targets.gguf.blocks import tensor_type
from hf_qat.targets.gguf.container import LazyTensor, written_bytes
from hf_qat.targets.gguf.families import family_of
from hf_qat.targets.gguf.metadata import file_metadata
from hf_qat.targets.gguf.tensors import file_tensors

LATER_METADATA_BYTES = 1024
"""Room for what a save may add to the source's metadata, such as a stop token or a longer name."""


def file_bytes(
    model: PreTrainedModel, schemes: Mapping[str, Scheme], dtype: torch.dtype, source: Source
) -> int:
    """An upper bound on the file's size, at most `LATER_METADATA_BYTES` above it.

    `model` may be on the meta device, and has its experts split. `dtype` is that of its float tensors.
    """
    entries = []
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if key not in model.all_tied_weights_keys:
            scheme = schemes.get(layer := key.removesuffix(".weight"))
            shape = tuple((oriented(model.get_submodule(layer), parameter) if scheme else parameter).shape)
            entries.append(Entry(key, key, dtype, shape, shape, scheme))
    tensors = file_tensors(model, entries, lambda entry: ())
    with silenced():  # the target's check gives the warnings
        metadata = file_metadata(model, source, source.name, tensors)
    return written_bytes(family_of(model).name, metadata, tensors) + LATER_METADATA_BYTES


def tensor_bytes(grid: Grid, rows: int, width: int) -> int:
    """A layer's share of `file_bytes`: giving it another of llama.cpp's grids changes both alike."""
    entry = Entry("", "", torch.float32, (rows, width), (rows, width), Scheme(grid))
    return LazyTensor(tensor_type(entry), entry.shape, list).padded_bytes
