"""A tokenizer and its chat templates as GGUF metadata."""

import json
from typing import Any

from gguf import Keys, TokenType
from transformers import GenerationConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hf_qat.errors import QATError
from hf_qat.targets.gguf.builtin_tokenizers import (
    BYTE_TOKENS,
    SPACE,
    adds_space,
    byte_level_splitter,
    merge_scores,
    refuse,
)
from hf_qat.targets.gguf.generation import stop_metadata


def tokenizer_metadata(
    tokenizer: PreTrainedTokenizerBase, size: int, generation: GenerationConfig
) -> dict[str, Any]:
    """The tokenizer, its special tokens and chat templates, for a model with `size` embeddings."""
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        refuse("it has no tokenizer.json")
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        refuse("it is not plain byte-pair encoding")
    tokens, types = _tokens(description, size)
    metadata = {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: list(map(int, types))}
    if model["byte_fallback"]:
        scores = merge_scores(model, {token["content"] for token in description["added_tokens"]})
        metadata |= {
            Keys.Tokenizer.MODEL: "llama",
            Keys.Tokenizer.PRE: "default",
            Keys.Tokenizer.ADD_PREFIX: adds_space(description),
            Keys.Tokenizer.SCORES: [scores.get(token, -float(len(model["merges"]))) for token in tokens],
        }
    else:
        metadata |= {
            Keys.Tokenizer.MODEL: "gpt2",
            Keys.Tokenizer.PRE: byte_level_splitter(description),
            # llama.cpp needs the list, and the writer cannot write an empty one. No text holds this pair.
            Keys.Tokenizer.MERGES: [" ".join(pair) for pair in model["merges"]] or [f"{SPACE} {SPACE}"],
        }
    stops = stop_metadata(tokenizer.eos_token_id, generation, size)
    return {**metadata, **_special_tokens(tokenizer, stops), **_chat_templates(tokenizer)}


def _tokens(description: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """The text and the type of each id, from the contents of a tokenizer.json. Unused ids are padded."""
    model = description["model"]
    if max(model["vocab"].values()) >= size:
        raise QATError(
            f"The tokenizer has more than the model's {size} tokens: save the model's own beside it."
        )
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and text in BYTE_TOKENS
        tokens[index], types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in description["added_tokens"]:
        text, index = added["content"], added["id"]
        if index >= size:  # such as the image token of a model without vision: it has no embedding
            continue
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            refuse(f"its token {text!r} depends on the spaces around it")
        tokens[index] = text
        if added["special"]:
            types[index] = TokenType.CONTROL
        elif not (model["byte_fallback"] and SPACE in text):  # llama.cpp would print the mark, not a space
            types[index] = TokenType.USER_DEFINED
    return tokens, types


def _special_tokens(tokenizer: PreTrainedTokenizerBase, stops: dict[str, int]) -> dict[str, Any]:
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    framings = {(False, False): bare, (True, False): [bos, *bare], (False, True): [*bare, eos]}
    framings[True, True] = [bos, *bare, eos]
    framing = next((key for key, ids in framings.items() if ids == whole), None)
    if framing is None:
        refuse("it puts more than a start and an end token around a text")
    ids = {
        Keys.Tokenizer.BOS_ID: stops[Keys.Tokenizer.EOS_ID] if bos is None else bos,
        Keys.Tokenizer.UNK_ID: tokenizer.unk_token_id,
        Keys.Tokenizer.PAD_ID: tokenizer.pad_token_id,
        **stops,
    }
    adds = {Keys.Tokenizer.ADD_BOS: framing[0], Keys.Tokenizer.ADD_EOS: framing[1]}
    return {**{key: index for key, index in ids.items() if index is not None}, **adds}


def _chat_templates(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else dict(templates)
    metadata = {Keys.Tokenizer.CHAT_TEMPLATE: named.pop("default")} if "default" in named else {}
    metadata |= {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in named.items()}
    return {**metadata, Keys.Tokenizer.CHAT_TEMPLATES: list(named)} if named else metadata
