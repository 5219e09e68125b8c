"""All of a GGUF file's metadata: the architecture, the tokenizer, the types and the origin."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, Keys, LlamaFileType
from transformers import GenerationConfig, PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.serialization.ancestor import Ancestor
from hf_qat.serialization.redaction import Redactor
from hf_qat.serialization.source import Source
from hf_qat.targets.gguf.blocks import FILE_TYPES
from hf_qat.targets.gguf.container import LazyTensor
from hf_qat.targets.gguf.families import context_length, family_of, model_metadata
from hf_qat.targets.gguf.generation import sampling_metadata, stop_metadata
from hf_qat.targets.gguf.tensors import is_router
from hf_qat.targets.gguf.tokenizer import tokenizer_metadata

_LICENCE = {
    "license": Keys.General.LICENSE,
    "license_name": Keys.General.LICENSE_NAME,
    "license_link": Keys.General.LICENSE_LINK,
}
_MIXED = {
    LlamaFileType.MOSTLY_Q3_K_S: LlamaFileType.MOSTLY_Q3_K_M,
    LlamaFileType.MOSTLY_Q4_K_S: LlamaFileType.MOSTLY_Q4_K_M,
    LlamaFileType.MOSTLY_Q5_K_S: LlamaFileType.MOSTLY_Q5_K_M,
}
"""The types that have another label where the blocks mix them with others."""


def file_metadata(
    model: PreTrainedModel, source: Source, name: str, tensors: Mapping[str, LazyTensor]
) -> dict[str, Any]:
    """The metadata of a file with these tensors. `name` is a path or a Hub id to name the model after."""
    return {
        **model_metadata(model.config.get_text_config(), family_of(model)),
        **text_metadata(model, source, Path(name).name),
        Keys.General.FILE_TYPE: _file_type(tensors),
        Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION,
        **_origin(source.ancestor or Ancestor("")),
    }


def text_metadata(model: PreTrainedModel, source: Source, name: str) -> dict[str, Any]:
    """The metadata of the model's tokenizer and generation config. Refuses what llama.cpp lacks."""
    try:
        tokenizer = source.tokenizer()
    except QATError as error:
        raise QATError(f"GGUF holds the tokenizer, and {error}") from error
    try:
        generation = GenerationConfig.from_pretrained(source.location, **source.download_options())
    except OSError:  # there is none, and transformers then takes this one too
        generation = GenerationConfig.from_model_config(model.config)
    config = model.config.get_text_config()
    metadata = tokenizer_metadata(tokenizer, config.vocab_size, name)
    metadata |= stop_metadata(tokenizer.eos_token_id, generation, config.vocab_size)
    metadata.setdefault(Keys.Tokenizer.BOS_ID, metadata[Keys.Tokenizer.EOS_ID])
    return metadata | sampling_metadata(generation, context_length(config, family_of(model)))


def _file_type(tensors: Mapping[str, LazyTensor]) -> int:
    """The label of the type that holds most of the blocks' weights, as llama-quantize labels its files."""
    weights: Counter[GGMLQuantizationType] = Counter()
    for name, tensor in tensors.items():
        if name.startswith("blk.") and len(tensor.shape) > 1 and not is_router(name):
            weights[tensor.kind] += prod(tensor.shape)
    label = FILE_TYPES[max(weights, key=weights.__getitem__)]
    return int(_MIXED.get(label, label) if len(weights) > 1 else label)


def _origin(ancestor: Ancestor) -> dict[str, Any]:
    """Metadata that names the model's licence and its base, since the file may travel without a card."""
    licence = {_LICENCE[key]: Redactor({}).name(each) for key, each in ancestor.licence.items()}
    metadata: dict[str, Any] = {key: each for key, each in licence.items() if each}
    if ancestor.hub_id:
        metadata[Keys.General.BASE_MODEL_COUNT] = 1
        metadata[Keys.General.BASE_MODEL_NAME.format(id=0)] = ancestor.hub_id
    return metadata
