"""What onnxruntime-genai reads beside the graph: its config, and a tokenizer that its own code runs."""

import json
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from hf_qat.errors import QATError, first_line
from hf_qat.log import logger
from hf_qat.serialization.folder import json_bytes
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Unsupported
from hf_qat.targets.decoders import head_size, ropes_of
from hf_qat.targets.model_folder import generation_config, stop_tokens

CONFIG_NAME, GRAPH_NAME = "genai_config.json", "model.onnx"
CACHE_INPUTS = {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"}
CACHE_OUTPUTS = {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"}
_SEARCH = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
"""With transformers' defaults."""
_PROSE = "It's 1234.5, isn't it?\nCafé über señor. Привет, 世界 🙂"
_CODE = "def area(r):\n    return 3.14 * r**2  # a/b\n\n"
_CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Why?"},
]


def context_length(config: Any) -> int:
    """It ends where LongRoPE would change its frequencies, since the graph has one table of them."""
    (rope, *_) = ropes_of(config).values()
    is_cut = rope["rope_type"] == "longrope"
    return rope["original_max_position_embeddings"] if is_cut else config.max_position_embeddings


def write_files(folder: Path, source: Source, config: PreTrainedConfig) -> None:
    """Writes the config, and the tokenizer as transformers has built it: the runtime reads tokenizer.json."""
    tokenizer, generation = source.tokenizer(), generation_config(source, config)
    if not (stops := stop_tokens(source, config)):
        raise QATError(
            "onnxruntime-genai needs an end token: set the tokenizer's eos_token, and save it again."
        )
    decoder = {
        "filename": GRAPH_NAME,
        "session_options": {"provider_options": []},
        "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask", **CACHE_INPUTS},
        "outputs": {"logits": "logits", **CACHE_OUTPUTS},
        "head_size": head_size(config),
        **{
            key: getattr(config, key)
            for key in ("hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
        },
    }
    # The runtime takes a pad token that ends a prompt for padding, so a stop token is the last choice.
    pads = generation.pad_token_id, tokenizer.pad_token_id
    pad = next((each for each in pads if each in range(config.vocab_size) and each not in stops), None)
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": pad}
    model = {key: stops[0] if value is None else value for key, value in tokens.items()}
    model |= {
        "type": config.model_type,
        "vocab_size": config.vocab_size,
        "context_length": context_length(config),
    }
    search = _SEARCH | {key: value for key in _SEARCH if (value := getattr(generation, key)) is not None}
    search |= {"max_length": context_length(config), "past_present_share_buffer": True}
    (folder / CONFIG_NAME).write_bytes(json_bytes({"model": model | {"decoder": decoder}, "search": search}))
    tokenizer.model_max_length = context_length(config)  # the runtime cannot read transformers' "no limit"
    tokenizer.save_pretrained(folder)


def require_packages() -> None:
    for package in "onnx", "onnxruntime_genai":
        if find_spec(package) is None:
            raise QATError(f"The target 'onnx' needs {package}: run `pip install 'hf-qat[onnx]'`.")


def require_same_tokens(source: Source, config: PreTrainedConfig) -> None:
    """Tries the runtime's tokenizer and chat template. It may differ only in how it takes spaces."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing it would report to its makers
    import onnxruntime_genai

    ours, wanted, found = source.tokenizer(), "", ""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), source, config)
        try:
            theirs = onnxruntime_genai.Tokenizer(folder)
            if ours.chat_template:
                wanted = ours.apply_chat_template(_CHAT, add_generation_prompt=True, tokenize=False)
                found = theirs.apply_chat_template(json.dumps(_CHAT))
        except RuntimeError as error:
            cause = f"onnxruntime-genai cannot run this tokenizer or its template ({first_line(error)})"
            raise Unsupported(cause) from error

    def agree(text: str) -> bool:
        """The runtime adds no special tokens unless it is told to."""
        return theirs.encode(text).tolist() == ours.encode(text, add_special_tokens=False)

    if not agree(_PROSE):
        raise Unsupported("onnxruntime-genai would split text into other tokens than this tokenizer does")
    if found != wanted:
        raise Unsupported("onnxruntime-genai would render this chat template differently")
    if not agree(_CODE + wanted):
        logger.warning(
            "onnxruntime-genai takes runs of spaces, or those beside special tokens, differently from this "
            "tokenizer: where that matters, give it token ids."
        )
