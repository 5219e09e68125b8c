"""Writes the exports that are Hugging Face folders: one safetensors file, a config and the side files."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME

from hf_qat.errors import QATError
from hf_qat.integrations.private_names import meta_model
from hf_qat.layers.decoding import distinct_tokens
from hf_qat.layers.summary import fold_names
from hf_qat.log import logger, progress
from hf_qat.serialization.atomic import atomic_folder
from hf_qat.serialization.classes import language_model_class, load_config
from hf_qat.serialization.folder import CARD_NAME, json_bytes
from hf_qat.serialization.reader import Entry, SavedModel, float_values
from hf_qat.serialization.side_files import write_files
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.base import Export, Target, require_same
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
    variant: str | None = None,
    finish: Callable[[Path], None] | None = None,
) -> None:
    """Writes the tensors, the JSON `configs` under their file names, the side files and the card.

    A `variant` in the weight file's name keeps `from_pretrained` off it. `finish` gets that file, and adds
    others beside it.
    """
    weights = SAFE_WEIGHTS_NAME.replace(".", f".{variant}.") if variant else SAFE_WEIGHTS_NAME
    require_replaceable(output, target, target_of(output / weights) == target)
    specs = {key: spec for tensor in tensors for key, spec in tensor.specs().items()}
    pieces = (piece for tensor in tensors for piece in tensor.pieces())
    with atomic_folder(output, "--output") as draft:
        write_tensors(draft / weights, specs, pieces, {_MARK: target})
        copy_side_files(model, draft)
        for name, config in configs.items():
            (draft / name).write_bytes(json_bytes(config))
        (draft / CARD_NAME).write_bytes(card(weights).encode())
        written = WeightFiles([draft / weights])
        for tensor in progress(tensors, "Checking", "tensor"):
            tensor.verify(written)
        if finish is not None:
            finish(draft / weights)


def warn_of_unused(target: Target, model: SavedModel) -> None:
    if model.verbatim:
        logger.warning(
            "%s has no place for tensors that the model itself does not use, so it lacks %s.",
            *(target.title, fold_names([entry.stored for entry in model.verbatim])),
        )


def require_replaceable(output: Path, target: str, is_earlier_export: bool) -> None:
    if output.exists() and not (output.is_dir() and (is_earlier_export or not any(output.iterdir()))):
        raise QATError(f"{output} holds something other than a {target} export: give a new or empty folder.")


def copy_side_files(model: SavedModel, folder: Path) -> None:
    write_files(folder, model.source.side_files)
    if (model.folder / GENERATION_CONFIG_NAME).is_file():
        shutil.copyfile(model.folder / GENERATION_CONFIG_NAME, folder / GENERATION_CONFIG_NAME)


def generation_config(source: Source, config: PreTrainedConfig) -> GenerationConfig:
    if source.has(GENERATION_CONFIG_NAME):
        return GenerationConfig.from_pretrained(source.location, **source.download_options())
    return GenerationConfig.from_model_config(config)


def stop_tokens(source: Source, config: PreTrainedConfig) -> list[int]:
    """The tokens that end a reply. The tokenizer's counts too, since a chat's turn often ends with that."""
    stops = distinct_tokens(generation_config(source, config).eos_token_id, source.tokenizer().eos_token_id)
    return [index for index in stops if index < config.vocab_size]


def open_folder(
    name: str,
    options: Mapping[str, Any],
    target: Target,
    is_of_format: Callable[[Source], bool],
    read: Callable[[WeightFiles, Source, PreTrainedModel], dict[str, Tensor]],
) -> Export | None:
    """`ExportTarget.open` for what `write_folder` wrote. `read` gives a float model's tensors."""
    try:
        source = _ExportFolder.open(name, **options)
    except QATError:  # opening it as a model says why
        return None
    if not is_of_format(source):
        return None
    files = WeightFiles(source.weight_files())
    if not files.files or target_of(files.files[0]) != target.name:
        raise QATError(
            f"{name} is not a model for {target.title} as `hf-qat export` wrote it, and others cannot be "
            "read exactly: give such an export, or the model that it came from."
        )
    config = load_config(source)
    vars(config).pop("quantization_config", None)
    model_class, attention = language_model_class(source, config), source.attn_implementation
    skeleton = meta_model(model_class, config, dtype=torch.float32, attn_implementation=attention)
    skeleton.generation_config = generation_config(source, config)
    tensors = partial(read, files, source, skeleton)
    return Export(name, target.name, skeleton, source.tokenizer(), source.weight_bytes(), tensors)


class _ExportFolder(Source):
    manifest = None  # its quantization_config is that of the runtime


def float_config(model: SavedModel, dtype: str) -> dict[str, Any]:
    """The saved model's config.json, without its quantization config."""
    config = model.source.config()
    for part in (config, *(config.get(name) for name in model.skeleton.config.sub_configs)):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
            part["dtype"] = dtype
    return config


def target_of(file: Path) -> str | None:
    """The target that a weight file was exported for. None if it is no export of ours."""
    try:
        return WeightFiles([file]).metadata.get(_MARK)
    except QATError:
        return None
