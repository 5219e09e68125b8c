"""A tokenizer as GGUF metadata, and back.

llama.cpp runs only its built-in tokenizers, so writing finds the one that splits and merges text alike.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NoReturn

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from hf_qat.errors import QATError
from hf_qat.log import logger
from hf_qat.targets.base import Unsupported

_SPACE = "▁"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED)
_PHI3_NAME = re.compile(r"(phi)-?3", re.IGNORECASE)
_PHI3_PLAIN = frozenset({"<unk>", "<s>", "<|endoftext|>"})

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_CONTRACTIONS_AND_WORDS = rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTIONS_AND_WORDS}|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"
_QWEN2 = rf"{_CONTRACTIONS_AND_WORDS}|\p{{N}}|{_SIGNS_AND_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+", rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*")
_SLASHES_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = "|".join([*_CASED, r"\p{N}", _SLASHES_AND_SPACES])
_O200K = "|".join([*(f"{word}{_CONTRACTIONS}?" for word in _CASED), r"\p{N}{1,3}", _SLASHES_AND_SPACES])
# By the pre-tokenizer's steps, and by whether a word that is a token skips the merges.
_SPLITTERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_O200K, "bytes"), False): "gpt-4o",
}
_ROLES = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
}


def tokenizer_metadata(tokenizer: PreTrainedTokenizerBase, size: int, name: str) -> dict[str, Any]:
    """The tokenizer, its special tokens and chat templates, for a model with `size` embeddings."""
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        _refuse("it has no tokenizer.json")
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        _refuse("it is not plain byte-pair encoding")
    tokens, types = _tokens(description, size)
    metadata = {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: list(map(int, types))}
    if model["byte_fallback"]:
        scores = _merge_scores(model, {token["content"] for token in description["added_tokens"]})
        metadata |= {
            Keys.Tokenizer.MODEL: "llama",
            Keys.Tokenizer.PRE: "default",
            Keys.Tokenizer.ADD_PREFIX: _adds_space(description),
            Keys.Tokenizer.SCORES: [scores.get(token, -float(len(model["merges"]))) for token in tokens],
        }
    else:
        metadata |= {
            Keys.Tokenizer.MODEL: "gpt2",
            Keys.Tokenizer.PRE: _byte_level_splitter(description),
            # llama.cpp needs the list, and the writer cannot write an empty one. No text holds this pair.
            Keys.Tokenizer.MERGES: [" ".join(pair) for pair in model["merges"]] or [f"{_SPACE} {_SPACE}"],
        }
    metadata[Keys.General.NAME] = _name_for_spaces(name, description["added_tokens"], tokens, types)
    return metadata | _special_tokens(tokenizer, size) | _chat_templates(tokenizer)


def _tokens(description: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """The text and the type of each id, from the contents of a tokenizer.json. Unused ids are padded."""
    model = description["model"]
    if max(model["vocab"].values()) >= size:
        raise QATError(
            f"The tokenizer has more than the model's {size} tokens: save the model's own beside it."
        )
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and text in _BYTE_TOKENS
        tokens[index], types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in description["added_tokens"]:
        text, index = added["content"], added["id"]
        if index >= size:  # such as the image token of a model without vision: it has no embedding
            continue
        if added["single_word"]:
            _refuse(f"its token {text!r} counts only as a word of its own")
        tokens[index] = text
        if added["special"]:
            types[index] = TokenType.CONTROL
        elif not (model["byte_fallback"] and _SPACE in text):  # llama.cpp would print the mark, not a space
            types[index] = TokenType.USER_DEFINED
    return tokens, types


def _name_for_spaces(
    name: str, added: list[dict[str, Any]], tokens: list[str], types: list[TokenType]
) -> str:
    """The model's name, changed if need be: by it, llama.cpp decides which tokens swallow spaces."""
    on_right = {each["content"] for each in added if each["rstrip"]}
    has_markers = "</s>" in on_right and _PHI3_PLAIN.issubset(tokens)  # llama.cpp fails without any of these
    is_like_phi3 = has_markers and on_right == _swallowing_in_phi3(tokens, types)
    differing = [each["content"] for each in added if each["lstrip"] or (each["rstrip"] and not is_like_phi3)]
    if differing:
        logger.warning(
            "llama.cpp keeps the spaces beside tokens such as %s, and this tokenizer drops them: "
            "put none there.",
            differing[0],
        )
    if not is_like_phi3:
        return _PHI3_NAME.sub(r"\1 3", name)
    return name if _PHI3_NAME.search(name) else f"{name} (Phi-3)"


def _swallowing_in_phi3(tokens: Sequence[str], types: Sequence[int]) -> set[str]:
    """The tokens after which llama.cpp drops spaces, in a model with Phi-3 in its name."""
    return {token for token, kind in zip(tokens, types, strict=True) if kind in _ADDED} - _PHI3_PLAIN


def _special_tokens(tokenizer: PreTrainedTokenizerBase, size: int) -> dict[str, Any]:
    """The ids of the special tokens that have an embedding, and which of them are put around a text."""
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    ids = {key: getattr(tokenizer, f"{role}_id") for role, key in _ROLES.items()}
    ids = {key: index for key, index in ids.items() if index is not None and index < size}
    for adds_bos, adds_eos in product((False, True), repeat=2):
        if whole == [bos] * adds_bos + bare + [eos] * adds_eos:
            return ids | {Keys.Tokenizer.ADD_BOS: adds_bos, Keys.Tokenizer.ADD_EOS: adds_eos}
    _refuse("it puts more than a start and an end token around a text")


def _chat_templates(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else dict(templates)
    metadata = {Keys.Tokenizer.CHAT_TEMPLATE: named.pop("default")} if "default" in named else {}
    metadata |= {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in named.items()}
    return {**metadata, Keys.Tokenizer.CHAT_TEMPLATES: list(named)} if named else metadata


def _byte_level_splitter(description: dict[str, Any]) -> str:
    """llama.cpp's name for the pre-tokenizer in the contents of a tokenizer.json."""
    normalizing = [step["type"] for step in _steps(description["normalizer"])]
    if normalizing == ["NFC"]:
        logger.warning("llama.cpp does not compose accents as this tokenizer does: give it text in NFC form.")
    elif normalizing:
        _refuse(f"it normalizes text by {', '.join(normalizing)}")
    steps = tuple(name for step in _steps(description["pre_tokenizer"]) for name in _splits(step))
    key = (steps, bool(description["model"].get("ignore_merges")))
    if key not in _SPLITTERS:
        _refuse("it splits text unlike those of GPT-2, SmolLM, Llama 3, Qwen, Mistral and Phi-4")
    return _SPLITTERS[key]


def _adds_space(description: dict[str, Any]) -> bool:
    """Whether a tokenizer that came from SentencePiece puts a space before the text."""
    marks_spaces = adds = False
    for step in (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])):
        is_on_spaces = step.get("pattern") == {"String": " "}
        if step["type"] == "Prepend" and step["prepend"] == _SPACE:
            adds = True
        elif step["type"] == "Replace" and is_on_spaces and step["content"] == _SPACE:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == _SPACE and not step["split"]:
            marks_spaces = True
            if step["prepend_scheme"] != "never":
                adds = True
                logger.warning(
                    "llama.cpp adds a space at the start and after special tokens, as SentencePiece does. "
                    "Where this tokenizer adds none, the token ids differ: send ids if that matters."
                )
        elif not (step["type"] == "Split" and is_on_spaces and marks_spaces):  # no space is left to split at
            _refuse(f"it has a {step['type']} step that SentencePiece lacks")
    if not marks_spaces:
        _refuse("it falls back to bytes, but does not mark spaces as SentencePiece does")
    return adds


def _merge_scores(model: dict[str, Any], added: set[str]) -> dict[str, float]:
    """SentencePiece scores that give the order of the BPE merges.

    llama.cpp joins any two neighbours that make a token, best score first, so each such pair must be a merge.
    """
    vocabulary, merges = model["vocab"], model["merges"]
    # An ASCII character serves as its own byte: Gemma 1 and 2 have a tab in the place of <0x09>.
    characters = {f"<0x{byte:02X}>" for byte in range(128) if chr(byte) in vocabulary}
    if _BYTE_TOKENS - vocabulary.keys() - characters or model.get("ignore_merges"):
        _refuse("it falls back to bytes, but did not come from SentencePiece")
    pairs = set(map(tuple, merges))
    for token in vocabulary.keys() - added - _BYTE_TOKENS:
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in vocabulary and right in vocabulary and (left, right) not in pairs:
                _refuse(f"it does not merge {left!r} and {right!r}, which SentencePiece would")
    return {"".join(merges[rank]): -float(rank) for rank in reversed(range(len(merges)))}


def _refuse(reason: str) -> NoReturn:
    raise Unsupported(f"llama.cpp cannot run this tokenizer, because {reason}")


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part is not None and part["type"] == "Sequence":
        for step in part.get("normalizers") or part.get("pretokenizers") or []:
            yield from _steps(step)
    elif part is not None:
        yield part


def _splits(step: dict[str, Any]) -> list[str]:
    """A pre-tokenizer step as it is spelled in the keys of `_SPLITTERS`."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return ["words", "bytes"] if step["use_regex"] else ["bytes"]
    if step["type"] == "Digits" and step["individual_digits"]:
        return ["digits"]
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (
        ("Isolated", False),
        ("Removed", True),
    ):
        return [step["pattern"].get("Regex", "other")]
    return ["other"]


def read_tokenizer(metadata: Mapping[str, Any]) -> PreTrainedTokenizerFast:
    """The tokenizer that a GGUF file's metadata describes. It gives the ids that llama.cpp does."""
    tokens, types = metadata[Keys.Tokenizer.LIST], metadata[Keys.Tokenizer.TOKEN_TYPE]
    vocabulary = {token: index for index, token in enumerate(tokens) if types[index] != TokenType.UNUSED}
    is_phi3 = _PHI3_NAME.search(metadata.get(Keys.General.NAME, ""))
    swallowing = _swallowing_in_phi3(tokens, types) if is_phi3 else ()
    added = {
        token: AddedToken(
            token, special=kind == TokenType.CONTROL, normalized=False, rstrip=token in swallowing
        )
        for token, kind in zip(tokens, types, strict=True)
        if kind in _ADDED
    }
    builders = {"gpt2": _read_byte_level, "llama": _read_sentencepiece}
    if (kind := metadata[Keys.Tokenizer.MODEL]) not in builders:
        raise Unsupported(f"its tokenizer is of the kind {kind!r}")
    core = builders[kind](metadata, vocabulary)
    core.add_tokens(list(added.values()))
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        add_bos_token=metadata[Keys.Tokenizer.ADD_BOS],
        add_eos_token=metadata.get(Keys.Tokenizer.ADD_EOS, False),
        chat_template=_read_chat_templates(metadata),
        **{role: tokens[metadata[key]] for role, key in _ROLES.items() if key in metadata},
    )


def _read_byte_level(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    splitters, name = {name: how for how, name in _SPLITTERS.items()}, metadata[Keys.Tokenizer.PRE]
    if name not in splitters:
        raise Unsupported(f"its tokenizer splits text as {name!r}")
    steps, ignore_merges = splitters[name]
    pairs = (tuple(pair.split(" ")) for pair in metadata[Keys.Tokenizer.MERGES])
    merges = [
        pair for pair in pairs if pair != (_SPACE, _SPACE)
    ]  # the writer's placeholder for an empty list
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


def _read_sentencepiece(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    scores, types = metadata[Keys.Tokenizer.SCORES], metadata[Keys.Tokenizer.TOKEN_TYPE]
    merged = {token: scores[index] for token, index in vocabulary.items() if types[index] == TokenType.NORMAL}
    core = Tokenizer(models.BPE(vocabulary, generate_merges(vocabulary, merged), byte_fallback=True))
    adds_space = metadata.get(Keys.Tokenizer.ADD_PREFIX, True)
    core.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * adds_space, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * adds_space])
    return core


def _read_chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    default = metadata.get(Keys.Tokenizer.CHAT_TEMPLATE)
    names = metadata.get(Keys.Tokenizer.CHAT_TEMPLATES, [])
    named = {name: metadata[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] for name in names}
    return {"default": default, **named} if default and named else named or default
