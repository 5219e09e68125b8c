"""The tokenizer that a GGUF file's metadata describes. It gives the ids that llama.cpp does."""

from collections.abc import Mapping
from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from hf_qat.targets.base import Unsupported
from hf_qat.targets.gguf.builtin_tokenizers import SPACE, SPLITTERS

_ROLES = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
}


def read_tokenizer(metadata: Mapping[str, Any]) -> PreTrainedTokenizerFast:
    tokens, types = metadata[Keys.Tokenizer.LIST], metadata[Keys.Tokenizer.TOKEN_TYPE]
    vocabulary = {token: index for index, token in enumerate(tokens) if types[index] != TokenType.UNUSED}
    added = {
        token: AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
        for token, kind in zip(tokens, types, strict=True)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    builders = {"gpt2": _byte_level, "llama": _sentencepiece}
    if (kind := metadata[Keys.Tokenizer.MODEL]) not in builders:
        raise Unsupported(f"its tokenizer is of the kind {kind!r}")
    core = builders[kind](metadata, vocabulary)
    core.add_tokens(list(added.values()))
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        add_bos_token=metadata[Keys.Tokenizer.ADD_BOS],
        add_eos_token=metadata.get(Keys.Tokenizer.ADD_EOS, False),
        chat_template=_chat_templates(metadata),
        **{role: tokens[metadata[key]] for role, key in _ROLES.items() if key in metadata},
    )


def _byte_level(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    splitters, name = {name: how for how, name in SPLITTERS.items()}, metadata[Keys.Tokenizer.PRE]
    if name not in splitters:
        raise Unsupported(f"its tokenizer splits text as {name!r}")
    steps, ignore_merges = splitters[name]
    pairs = (tuple(pair.split(" ")) for pair in metadata[Keys.Tokenizer.MERGES])
    merges = [pair for pair in pairs if pair != (SPACE, SPACE)]  # the writer's placeholder for an empty list
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    splits = [
        pre_tokenizers.Digits(individual_digits=True)
        if step == "digits"
        else pre_tokenizers.Split(Regex(step), "isolated")
        for step in steps
        if step not in ("words", "bytes")
    ]
    raw_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="words" in steps)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*splits, raw_bytes]), decoders.ByteLevel()
    return core


def _sentencepiece(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    scores, types = metadata[Keys.Tokenizer.SCORES], metadata[Keys.Tokenizer.TOKEN_TYPE]
    merged = {token: scores[index] for token, index in vocabulary.items() if types[index] == TokenType.NORMAL}
    core = Tokenizer(models.BPE(vocabulary, generate_merges(vocabulary, merged), byte_fallback=True))
    adds_space = metadata.get(Keys.Tokenizer.ADD_PREFIX, True)
    core.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * adds_space, normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * adds_space])
    return core


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    default = metadata.get(Keys.Tokenizer.CHAT_TEMPLATE)
    names = metadata.get(Keys.Tokenizer.CHAT_TEMPLATES, [])
    named = {name: metadata[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] for name in names}
    return {"default": default, **named} if default and named else named or default
