"""Writes the exports that are Hugging Face folders: one safetensors file, a config and the side files."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME

from hf_qat.errors import QATError
from hf_qat.export.base import require_same
from hf_qat.export.tensor_file import Spec, write_tensors
from hf_qat.formats.atomic import atomic_folder
from hf_qat.formats.folder import CARD_NAME, json_bytes
from hf_qat.formats.reader import Entry, SavedModel, float_values
from hf_qat.formats.side_files import write_files
from hf_qat.formats.weight_files import WeightFiles

# In the weight file and not the config, which a model trained further from the export would inherit.
_MARK = "hf_qat_export"


@contextmanager
def model_folder(
    model: SavedModel,
    target: str,
    output: Path,
    card: Callable[[str], str],
    specs: Mapping[str, Spec],
    pieces: Iterable[tuple[str, Tensor]],
) -> Iterator[Path]:
    """Writes the weights, side files and card. Yields the draft, to which the caller adds the config."""
    if output.exists() and not (
        output.is_dir() and (target_of(output) == target or not any(output.iterdir()))
    ):
        raise QATError(f"{output} holds something other than a {target} export: give a new or empty folder.")
    with atomic_folder(output, "--output") as draft:
        write_tensors(draft / SAFE_WEIGHTS_NAME, specs, pieces, {_MARK: target})
        write_files(draft, model.source.side_files)
        if (model.folder / GENERATION_CONFIG_NAME).is_file():
            shutil.copyfile(model.folder / GENERATION_CONFIG_NAME, draft / GENERATION_CONFIG_NAME)
        (draft / CARD_NAME).write_bytes(card(SAFE_WEIGHTS_NAME).encode())
        yield draft


def write_config(model: SavedModel, draft: Path, dtype: str, **additions: Any) -> None:
    """Writes the saved model's config.json without our quantization config, and with `additions`."""
    config = model.source.config()
    for part in (config, *(config.get(name) for name in model.skeleton.config.sub_configs)):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
            part["dtype"] = dtype
    write_json(draft / CONFIG_NAME, {**config, **additions})


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_bytes(json_bytes(content))


def stock_pieces(model: SavedModel, entry: Entry) -> Iterator[Tensor]:
    """The entry's dequantized values, in the shape that transformers' own module has."""
    for values in map(float_values, model.pieces(entry)):
        yield values.T if entry.is_conv1d else values.reshape(values.shape[:1] + entry.stock_shape[1:])


def check_float(model: SavedModel, entry: Entry, written: WeightFiles) -> None:
    """Compares a tensor that the export holds in float with the model's."""
    for rows, expected in zip(entry.spans(), stock_pieces(model, entry), strict=True):
        require_same(entry.name, written.read(entry.stored, rows), expected)


def target_of(folder: Path) -> str | None:
    """The target that the folder was exported for. None if it is no export of ours."""
    try:
        return WeightFiles([folder / SAFE_WEIGHTS_NAME]).metadata.get(_MARK)
    except QATError:
        return None
