"""What can be known about a model before its weights are read."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hf_qat.errors import QATError, first_line
from hf_qat.evaluation.scoring import WINDOW_LENGTH, context_limit
from hf_qat.formats.folder import load_tokenizer, read_manifest
from hf_qat.formats.manifest import Manifest


@dataclass(frozen=True)
class Source:
    name: str
    manifest: Manifest | None
    """None for a float model."""
    skeleton: PreTrainedModel
    """The architecture, on the meta device."""
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype

    @property
    def vocabulary_size(self) -> int:
        return self.skeleton.config.get_text_config().vocab_size

    def row_length(self, wanted: int | None) -> int:
        return row_length(self.skeleton, wanted)

    def require_same_vocabulary(self, other: "Source") -> None:
        if (self.vocabulary_size, self.tokenizer.get_vocab()) != (
            other.vocabulary_size,
            other.tokenizer.get_vocab(),
        ):
            raise QATError(
                f"{other.name} has another vocabulary than {self.name}: use a model of its family."
            )


def row_length(model: PreTrainedModel, wanted: int | None) -> int:
    limit = context_limit(model.config.get_text_config())
    if wanted is not None and limit is not None and wanted > limit:
        raise QATError(
            f"--max_length {wanted} is beyond the context of {model.name_or_path}: use at most {limit}."
        )
    return wanted or min(WINDOW_LENGTH, limit or WINDOW_LENGTH)


def open_skeleton(name: str) -> PreTrainedModel:
    """On the meta device, in the dtype of the model's files."""
    read_manifest(name)  # for its errors
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(
                config, dtype=config.dtype or torch.float32, trust_remote_code=False
            )
    except (ValueError, OSError) as error:
        raise QATError(
            f"{name} is not a causal language model that transformers knows ({first_line(error)}): "
            "upgrade transformers, or use QATConfig from Python for other kinds of model."
        ) from error
    if getattr(config, "is_decoder", True) is False and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        raise QATError(f"{name} is an encoder, not a causal language model: use QATConfig from Python.")
    return skeleton


def open_source(name: str) -> Source:
    skeleton, folder = open_skeleton(name), Path(name)
    if folder.is_dir() and not any([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        raise QATError(f"{name} holds no weights: give a folder written by save_pretrained.")
    return Source(name, read_manifest(name), skeleton, load_tokenizer(name), skeleton.dtype)
