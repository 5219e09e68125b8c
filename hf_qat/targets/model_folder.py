"""Writes the exports that are Hugging Face folders: one safetensors file, a config and the side files."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME

from hf_qat.errors import QATError
from hf_qat.log import progress
from hf_qat.serialization.atomic import atomic_folder
from hf_qat.serialization.folder import CARD_NAME, json_bytes
from hf_qat.serialization.reader import Entry, SavedModel, float_values
from hf_qat.serialization.side_files import write_files
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.base import require_same
from hf_qat.targets.tensor_file import Spec, write_tensors

# In the weight file and not the config, which a model trained further from the export would inherit.
_MARK = "hf_qat_export"


class TensorWriter:
    """Writes one tensor of the model dequantized, in `dtype`. A subclass packs it instead."""

    def __init__(self, model: SavedModel, entry: Entry, dtype: torch.dtype) -> None:
        self.model, self.entry, self.dtype = model, entry, dtype

    def specs(self) -> dict[str, Spec]:
        """The dtype and shape of what it writes, by key."""
        return {self.entry.stored: (self.dtype, self.entry.module_shape)}

    def pieces(self) -> Iterator[tuple[str, Tensor]]:
        """What it writes, by key. A large tensor comes in several bands of rows."""
        entry = self.entry
        for values in map(float_values, self.model.pieces(entry)):
            shaped = (
                values.T if entry.is_conv1d else values.reshape(values.shape[:1] + entry.module_shape[1:])
            )
            yield entry.stored, shaped.to(self.dtype)

    def verify(self, written: WeightFiles) -> None:
        for rows, (key, expected) in zip(self.entry.spans(), self.pieces(), strict=True):
            require_same(self.entry.name, written.read(key, rows), expected)


def write_folder(
    model: SavedModel,
    target: str,
    output: Path,
    card: Callable[[str], str],
    tensors: Sequence[TensorWriter],
    configs: Mapping[str, Mapping[str, Any]],
) -> None:
    """Writes the tensors, the JSON `configs` under their file names, the side files and the card."""
    if output.exists() and not (
        output.is_dir() and (target_of(output) == target or not any(output.iterdir()))
    ):
        raise QATError(f"{output} holds something other than a {target} export: give a new or empty folder.")
    specs = {key: spec for tensor in tensors for key, spec in tensor.specs().items()}
    pieces = (piece for tensor in tensors for piece in tensor.pieces())
    with atomic_folder(output, "--output") as draft:
        write_tensors(draft / SAFE_WEIGHTS_NAME, specs, pieces, {_MARK: target})
        write_files(draft, model.source.side_files)
        if (model.folder / GENERATION_CONFIG_NAME).is_file():
            shutil.copyfile(model.folder / GENERATION_CONFIG_NAME, draft / GENERATION_CONFIG_NAME)
        for name, config in configs.items():
            (draft / name).write_bytes(json_bytes(config))
        (draft / CARD_NAME).write_bytes(card(SAFE_WEIGHTS_NAME).encode())
        written = WeightFiles([draft / SAFE_WEIGHTS_NAME])
        for tensor in progress(tensors, "Checking", "tensor"):
            tensor.verify(written)


def float_config(model: SavedModel, dtype: str) -> dict[str, Any]:
    """The saved model's config.json, without its quantization config."""
    config = model.source.config()
    for part in (config, *(config.get(name) for name in model.skeleton.config.sub_configs)):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
            part["dtype"] = dtype
    return config


def target_of(folder: Path) -> str | None:
    """The target that the folder was exported for. None if it is no export of ours."""
    try:
        return WeightFiles([folder / SAFE_WEIGHTS_NAME]).metadata.get(_MARK)
    except QATError:
        return None
