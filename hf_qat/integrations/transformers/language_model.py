"""A causal language model before its weights are read: its architecture and tokenizer, checked."""

from dataclasses import dataclass

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_qat.errors import QATError, first_line
from hf_qat.integrations.private_names import meta_model
from hf_qat.integrations.transformers.load import load_float, load_packed
from hf_qat.layers.summary import expected_bytes
from hf_qat.serialization.classes import language_model_class, load_config
from hf_qat.serialization.folder import MERGE_ADAPTER
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import require_readable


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

    @property
    def weight_bytes(self) -> int:
        """A float model's size is counted from its shapes, since its files may hold a tied weight twice."""
        if self.source.manifest is None:
            return expected_bytes(self.skeleton, None, self.dtype)
        return self.source.weight_bytes()

    def require_rows_for(self, tokens: torch.Tensor) -> None:
        """Refuses token ids that lie beyond the embedding's rows."""
        if tokens.numel() and (largest := int(tokens.max())) >= self.vocabulary_size:
            token = self.tokenizer.convert_ids_to_tokens(largest)
            raise QATError(
                f"The tokenizer of {self.name} has the token {token!r} at {largest}, and the embedding only "
                f"{self.vocabulary_size} rows: save the model's own tokenizer there, or the model after "
                "resize_token_embeddings."
            )


def open_skeleton(name: str | Source) -> PreTrainedModel:
    """A causal language model's architecture on the meta device, in the dtype of its files."""
    source = Source.open(name)
    config = load_config(source)
    model_class = language_model_class(source, config)
    if getattr(config, "is_decoder", True) is False and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        raise QATError(
            f"{source.name} is an encoder, not a causal language model: use QATConfig from Python."
        )
    options = {"dtype": config.dtype or torch.float32, "attn_implementation": source.attn_implementation}
    try:
        return meta_model(model_class, config, **options)
    except (ValueError, OSError, ImportError) as error:
        flag = " or --attn_implementation" * bool(source.attn_implementation)
        raise QATError(
            f"{source.name} cannot be built ({first_line(error)}): mend its config{flag}."
        ) from error


def load_for_scoring(source: Source, device: torch.device) -> PreTrainedModel:
    """A float model or a packed one, computing in fp32."""
    if source.manifest is None:
        return load_float(source, device=device)
    return load_packed(source, dtype=torch.float32, device_map=device)
