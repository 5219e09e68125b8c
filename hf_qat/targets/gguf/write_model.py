"""Writes a saved model as one GGUF file, and compares the result with the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, MODEL_ARCH_NAMES, GGMLQuantizationType, Keys, TensorNameMap
from transformers import GenerationConfig, PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.layers.summary import fold_names
from hf_qat.log import logger
from hf_qat.serialization.ancestor import Ancestor
from hf_qat.serialization.atomic import atomic_file, atomic_folder
from hf_qat.serialization.folder import CARD_NAME
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.record import LocalFolder, read_record
from hf_qat.serialization.redaction import Redactor
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Unsupported
from hf_qat.targets.gguf.blocks import FILE_TYPES, tensor_type
from hf_qat.targets.gguf.container import LazyTensor, is_gguf, verify_file, write_file
from hf_qat.targets.gguf.families import (
    context_length,
    family_of,
    head_size,
    model_metadata,
    needs_float_head,
)
from hf_qat.targets.gguf.generation import sampling_metadata
from hf_qat.targets.gguf.rope import DIVISORS_NAME, frequency_divisors, interleave_halves
from hf_qat.targets.gguf.write_tokenizer import tokenizer_metadata

_LICENCE = {
    "license": Keys.General.LICENSE,
    "license_name": Keys.General.LICENSE_NAME,
    "license_link": Keys.General.LICENSE_LINK,
}


def write_gguf(model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
    if output.exists() and not is_gguf(output):
        raise QATError(f"{output} is there, and is not a GGUF file: give a new name, such as model.gguf.")
    metadata = _architecture_metadata(model.skeleton) | text_metadata(model.skeleton, model.source)
    tensors = _tensors(model)
    if model.verbatim:
        logger.warning(
            "GGUF has no place for tensors that the model itself does not use, so it lacks %s.",
            fold_names([entry.stored for entry in model.verbatim]),
        )
    metadata[Keys.General.NAME] = Path(model.manifest.base_model or model.folder).name
    kinds = Counter(tensor.kind for tensor in tensors.values() if len(tensor.shape) == 2)
    metadata[Keys.General.FILE_TYPE] = int(FILE_TYPES[kinds.most_common(1)[0][0]])
    metadata |= _origin(model.source.ancestor)
    with _draft_of_file(output, card) as draft:
        write_file(draft, metadata, tensors)
        verify_file(draft, metadata, tensors)


@contextmanager
def _draft_of_file(output: Path, card: Callable[[str], str]) -> Iterator[Path]:
    """The path to write to. A card is added only in an empty folder, or that of the same earlier export."""
    folder = output.parent
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    is_earlier = read_record(LocalFolder(folder)).keys() - {CARD_NAME} == {output.name}
    if (is_empty or is_earlier) and not output.name.startswith("."):  # hidden files stay in a draft
        with atomic_folder(folder, "--output") as draft:
            (draft / CARD_NAME).write_bytes(card(output.name).encode())
            yield draft / output.name
    else:
        with atomic_file(output, "--output") as draft:
            yield draft


def _origin(ancestor: Ancestor | None) -> dict[str, Any]:
    """Metadata that names the licence and the base model, since the file may travel without a card."""
    if ancestor is None:
        return {}
    metadata: dict[str, Any] = {
        _LICENCE[key]: Redactor({}).name(each) for key, each in ancestor.licence.items()
    }
    if ancestor.hub_id:
        metadata[Keys.General.BASE_MODEL_COUNT] = 1
        metadata[Keys.General.BASE_MODEL_NAME.format(id=0)] = ancestor.hub_id
    return {key: value for key, value in metadata.items() if value}


def _architecture_metadata(model: PreTrainedModel) -> dict[str, Any]:
    family, config = family_of(model), model.config
    architecture = MODEL_ARCH_NAMES[family.architecture]
    return {
        Keys.General.ARCHITECTURE: architecture,
        Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION,
        **{key.format(arch=architecture): value for key, value in model_metadata(config, family).items()},
    }


def text_metadata(model: PreTrainedModel, source: Source) -> dict[str, Any]:
    """The metadata of the model's tokenizer and generation config. Refuses what llama.cpp lacks."""
    try:
        tokenizer = source.tokenizer()
    except QATError as error:
        raise QATError(f"GGUF holds the tokenizer, and {error}") from error
    config = model.config
    try:
        generation = GenerationConfig.from_pretrained(source.location, **source.download_options())
    except OSError:  # there is none, and transformers then takes this one too
        generation = GenerationConfig.from_model_config(config)
    sampling = sampling_metadata(generation, context_length(config, family_of(model)))
    return tokenizer_metadata(tokenizer, config.vocab_size, generation) | sampling


def _tensors(model: SavedModel) -> dict[str, LazyTensor]:
    """The file's tensors, under llama.cpp's names."""
    config, family = model.skeleton.config, family_of(model.skeleton)
    names = TensorNameMap(family.architecture, config.num_hidden_layers)
    tensors, head = {}, model.manifest.tied_to.get("lm_head", "lm_head")
    if (divisors := frequency_divisors(config)) is not None:
        tensors[DIVISORS_NAME] = LazyTensor(
            GGMLQuantizationType.F32, divisors.shape, lambda: iter([divisors])
        )
    for entry in model.entries:
        if (name := names.get_name(entry.name, try_suffixes=(".weight", ".bias"))) is None:
            raise Unsupported(f"GGUF has no place for {entry.name}")
        tensor = LazyTensor(tensor_type(entry), entry.shape, partial(model.pieces, entry))
        if entry.scheme and entry.module == head and needs_float_head(config.model_type):
            logger.info("The head is written as exact fp32 values, or llama.cpp would round its inputs.")
            tensor = replace(tensor, kind=GGMLQuantizationType.F32)
        elif family.interleaves(entry.module):
            tensor = replace(tensor, adapt=partial(interleave_halves, head_size=head_size(config)))
        elif family.adds_one_to(entry.module):
            tensor = replace(tensor, adapt=lambda weight: weight + 1)
        tensors[name] = tensor
    return tensors
