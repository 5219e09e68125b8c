"""Writes a saved model as one GGUF file, and reads it back."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gguf import (
    GGML_QUANT_VERSION,
    MODEL_ARCH_NAMES,
    GGMLQuantizationType,
    Keys,
    LlamaFileType,
    TensorNameMap,
)
from transformers import GenerationConfig, PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.export.base import Unsupported, misread, require_same
from hf_qat.export.gguf.blocks import encode, tensor_type
from hf_qat.export.gguf.families import (
    Family,
    context_length,
    family_of,
    head_size,
    model_settings,
    needs_float_head,
)
from hf_qat.export.gguf.generation import sampling_settings
from hf_qat.export.gguf.header import (
    TensorInfo,
    as_stored,
    is_gguf,
    padding,
    read_header,
    read_values,
    write_header,
)
from hf_qat.export.gguf.rope import DIVISORS_NAME, frequency_divisors, interleave_halves
from hf_qat.export.gguf.vocabulary import vocabulary_settings
from hf_qat.export.tensor_file import raw_bytes
from hf_qat.formats.ancestor import Ancestor
from hf_qat.formats.atomic import atomic_file, atomic_folder
from hf_qat.formats.folder import CARD_NAME
from hf_qat.formats.public import Public
from hf_qat.formats.reader import Entry, Piece, SavedModel, float_values
from hf_qat.formats.record import LocalFolder, read_record
from hf_qat.formats.source import Source
from hf_qat.grid.quantize import QuantizedWeight
from hf_qat.layers.summary import fold_names
from hf_qat.log import logger, progress

_LICENCE = {
    "license": Keys.General.LICENSE,
    "license_name": Keys.General.LICENSE_NAME,
    "license_link": Keys.General.LICENSE_LINK,
}


@dataclass(frozen=True)
class _Tensor:
    info: TensorInfo
    pieces: Callable[[], Iterator[Piece]]


def write_gguf(model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
    if output.exists() and not is_gguf(output):
        raise QATError(f"{output} is there, and is not a GGUF file: give a new name, such as model.gguf.")
    settings = _settings(model.skeleton) | text_settings(model.skeleton, model.source)
    tensors = _tensors(model)
    if model.verbatim:
        logger.warning(
            "GGUF has no place for tensors that the model itself does not use, so it lacks %s.",
            fold_names([entry.stored for entry in model.verbatim]),
        )
    settings[Keys.General.NAME] = Path(model.manifest.base_model or model.folder).name
    settings[Keys.General.FILE_TYPE] = _file_type(tensors)
    settings |= _origin(model.source.ancestor)
    with _draft_of_file(output, card) as draft:
        write_header(draft, settings, {name: tensor.info for name, tensor in tensors.items()})
        with draft.open("ab") as file:
            for tensor in progress(tensors.values(), "Writing", "tensor"):
                file.write(bytes(padding(file)))
                for piece in tensor.pieces():
                    file.write(raw_bytes(encode(piece, tensor.info.kind)))
            file.write(bytes(padding(file)))
        _read_back(draft, settings, tensors)


@contextmanager
def _draft_of_file(output: Path, card: Callable[[str], str]) -> Iterator[Path]:
    """The file gets a card only in a folder of its own: a new or empty one, or that of its earlier export."""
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
    """The licence and the base model, since the file may travel without a card."""
    if ancestor is None:
        return {}
    settings: dict[str, Any] = {
        _LICENCE[key]: Public({}).name(each) for key, each in ancestor.licence.items()
    }
    if ancestor.hub_id:
        settings[Keys.General.BASE_MODEL_COUNT] = 1
        settings[Keys.General.BASE_MODEL_NAME.format(id=0)] = ancestor.hub_id
    return {key: value for key, value in settings.items() if value}


def _settings(model: PreTrainedModel) -> dict[str, Any]:
    family, config = family_of(model), model.config
    architecture = MODEL_ARCH_NAMES[family.architecture]
    return {
        Keys.General.ARCHITECTURE: architecture,
        Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION,
        **{key.format(arch=architecture): value for key, value in model_settings(config, family).items()},
    }


def text_settings(model: PreTrainedModel, source: Source) -> dict[str, Any]:
    """Those of the tokenizer and the generation config."""
    try:
        tokenizer = source.tokenizer()
    except QATError as error:
        raise QATError(f"GGUF holds the tokenizer, and {error}") from error
    config = model.config
    try:
        generation = GenerationConfig.from_pretrained(source.location, **source.download_options())
    except OSError:  # there is none, and transformers then takes this one too
        generation = GenerationConfig.from_model_config(config)
    sampling = sampling_settings(generation, context_length(config, family_of(model)))
    return vocabulary_settings(tokenizer, config.vocab_size, generation) | sampling


def _tensors(model: SavedModel) -> dict[str, _Tensor]:
    config, family = model.skeleton.config, family_of(model.skeleton)
    names = TensorNameMap(family.architecture, config.num_hidden_layers)
    tensors, head = {}, model.manifest.tied_to.get("lm_head", "lm_head")
    if (divisors := frequency_divisors(config)) is not None:
        info = TensorInfo(GGMLQuantizationType.F32, tuple(divisors.shape))
        tensors[DIVISORS_NAME] = _Tensor(info, lambda: iter([divisors]))
    for entry in model.entries:
        if (name := names.get_name(entry.name, try_suffixes=(".weight", ".bias"))) is None:
            raise Unsupported(f"GGUF has no place for {entry.name}")
        pieces = partial(_pieces, model, entry, family)
        if entry.scheme and entry.module == head and needs_float_head(config.model_type):
            logger.info("The head is written as exact fp32 values, or llama.cpp would round its inputs.")
            tensors[name] = _Tensor(TensorInfo(GGMLQuantizationType.F32, entry.shape), _expanded(pieces))
        else:
            tensors[name] = _Tensor(TensorInfo(tensor_type(entry), entry.shape), pieces)
    return tensors


def _pieces(model: SavedModel, entry: Entry, family: Family) -> Iterator[Piece]:
    """The entry as llama.cpp's code for the family uses it."""
    for piece in model.pieces(entry):
        if family.interleaves(entry.module):
            reorder = partial(interleave_halves, head_size=head_size(model.skeleton.config))
            if isinstance(piece, QuantizedWeight):
                yield replace(piece, codes=reorder(piece.codes), scale=reorder(piece.scale))
            else:
                yield reorder(piece)
        elif family.adds_one_to(entry.module):
            yield float_values(piece).float() + 1
        else:
            yield piece


def _expanded(pieces: Callable[[], Iterator[Piece]]) -> Callable[[], Iterator[Piece]]:
    return lambda: map(float_values, pieces())


def _file_type(tensors: Mapping[str, _Tensor]) -> int:
    """The label that llama.cpp and Ollama show: the commonest type among the matrices."""
    kinds = Counter(tensor.info.kind.name for tensor in tensors.values() if len(tensor.info.shape) == 2)
    ((kind, _),) = kinds.most_common(1)
    return int(LlamaFileType.ALL_F32 if kind == "F32" else LlamaFileType[f"MOSTLY_{kind}"])


def _read_back(path: Path, settings: Mapping[str, Any], tensors: Mapping[str, _Tensor]) -> None:
    """The gguf package decodes the blocks, so a fault in our packing cannot hide."""
    found, infos, starts = read_header(path)
    for key, value in settings.items():
        if found.get(key) != as_stored(value):
            raise misread(key)
    with path.open("rb") as file:
        for name, tensor in progress(tensors.items(), "Checking", "tensor"):
            if infos.get(name) != tensor.info:
                raise misread(name)
            file.seek(starts[name])
            for expected in map(float_values, tensor.pieces()):
                values = read_values(file, replace(tensor.info, shape=tuple(expected.shape)))
                require_same(name, values, expected.float())
