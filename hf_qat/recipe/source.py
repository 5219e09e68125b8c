"""What can be known about a model before its weights are read."""

from dataclasses import dataclass

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_qat.errors import QATError, first_line
from hf_qat.evaluation.scoring import WINDOW_LENGTH, context_limit
from hf_qat.formats.classes import language_model_class, load_config
from hf_qat.formats.folder import MERGE_ADAPTER
from hf_qat.formats.lineage import default_teacher
from hf_qat.formats.soundness import require_readable
from hf_qat.formats.source import Source


@dataclass(frozen=True)
class LanguageModel:
    source: Source
    skeleton: PreTrainedModel
    """The architecture, on the meta device."""
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype

    @classmethod
    def open(cls, source: Source) -> "LanguageModel":
        skeleton = open_skeleton(source)
        if source.has(ADAPTER_CONFIG_NAME):
            raise QATError(f"{source.name} holds a PEFT adapter beside the model: {MERGE_ADAPTER}")
        if not source.is_on_hub:  # a download is long work, and is checked as it arrives
            if not (files := source.weight_files()):
                raise QATError(f"{source.name} holds no weights: give a folder written by save_pretrained.")
            require_readable(files)
        model = cls(source, skeleton, source.tokenizer(), skeleton.dtype)
        # Gemma 3's image token has no row in its text models, so special tokens count only once they occur.
        added, rows = model.tokenizer.added_tokens_decoder, model.vocabulary_size
        beyond = [index for index in model.tokenizer.get_vocab().values() if index >= rows]
        model.require_rows_for(torch.tensor([i for i in beyond if not (i in added and added[i].special)]))
        source.card_metadata()  # for its errors
        return model

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def vocabulary_size(self) -> int:
        return self.skeleton.config.get_text_config().vocab_size

    def row_length(self, wanted: int | None) -> int:
        return row_length(self.skeleton, wanted)

    def require_rows_for(self, tokens: torch.Tensor) -> None:
        if tokens.numel() and (largest := int(tokens.max())) >= self.vocabulary_size:
            token = self.tokenizer.convert_ids_to_tokens(largest)
            raise QATError(
                f"The tokenizer of {self.name} has the token {token!r} at {largest}, and the embedding only "
                f"{self.vocabulary_size} rows: save the model's own tokenizer there, or the model after "
                "resize_token_embeddings."
            )

    def require_same_vocabulary(self, other: "LanguageModel") -> None:
        if (self.vocabulary_size, self.tokenizer.get_vocab()) != (
            other.vocabulary_size,
            other.tokenizer.get_vocab(),
        ):
            raise QATError(
                f"{other.name} has another vocabulary than {self.name}: use a model of its family."
            )

    def teacher(self, name: str | None, objective: str = "distill") -> "LanguageModel":
        """By default, a fine-tune is held to the model that it starts from."""
        if name is None and objective == "finetune":
            return self
        source = default_teacher(self.source) if name is None else self.source.beside(name)
        if source is self.source:
            return self
        teacher = self.open(source)
        self.require_same_vocabulary(teacher)
        return teacher


def row_length(model: PreTrainedModel, wanted: int | None) -> int:
    limit = context_limit(model.config.get_text_config())
    if wanted is not None and limit is not None and wanted > limit:
        raise QATError(
            f"--max_length {wanted} is beyond the context of {model.name_or_path}: use at most {limit}."
        )
    return wanted or min(WINDOW_LENGTH, limit or WINDOW_LENGTH)


def open_skeleton(name: str | Source) -> PreTrainedModel:
    """On the meta device, in the dtype of the model's files."""
    source = Source.open(name)
    config = load_config(source)
    model_class = language_model_class(source, config)
    if getattr(config, "is_decoder", True) is False and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        raise QATError(
            f"{source.name} is an encoder, not a causal language model: use QATConfig from Python."
        )
    options = {"dtype": config.dtype or torch.float32, "attn_implementation": source.attn_implementation}
    try:
        with torch.device("meta"):
            return model_class._from_config(config, **options)
    except (ValueError, OSError, ImportError) as error:
        flag = " or --attn_implementation" * bool(source.attn_implementation)
        raise QATError(
            f"{source.name} cannot be built ({first_line(error)}): mend its config{flag}."
        ) from error
