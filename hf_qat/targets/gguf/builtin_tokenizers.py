"""Finds which of llama.cpp's built-in tokenizers splits and merges text as a Hugging Face one does."""

from collections.abc import Iterator
from typing import Any, NoReturn

from hf_qat.log import logger
from hf_qat.targets.base import Unsupported

SPACE = "▁"
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))

_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTIONS_AND_WORDS}|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"
_QWEN2 = rf"{_CONTRACTIONS_AND_WORDS}|\p{{N}}|{_SIGNS_AND_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the pre-tokenizer's steps, and by whether a word that is a token skips the merges.
SPLITTERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_TEKKEN, "bytes"), True): "tekken",
}


def byte_level_splitter(description: dict[str, Any]) -> str:
    """llama.cpp's name for the pre-tokenizer in the contents of a tokenizer.json."""
    normalizers = [step["type"] for step in _steps(description["normalizer"])]
    if normalizers == ["NFC"]:
        logger.warning("llama.cpp does not compose accents as this tokenizer does: give it text in NFC form.")
    elif normalizers:
        refuse(f"it normalizes text by {', '.join(normalizers)}")
    steps = tuple(name for step in _steps(description["pre_tokenizer"]) for name in _splits(step))
    key = (steps, bool(description["model"].get("ignore_merges")))
    if key not in SPLITTERS:
        refuse("it splits text unlike those of GPT-2, SmolLM, Llama 3, Qwen and Mistral")
    return SPLITTERS[key]


def adds_space(description: dict[str, Any]) -> bool:
    """Whether a tokenizer that came from SentencePiece puts a space before the text."""
    marks_spaces = adds = False
    for step in (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])):
        is_on_spaces = step.get("pattern") == {"String": " "}
        if step["type"] == "Prepend" and step["prepend"] == SPACE:
            adds = True
        elif step["type"] == "Replace" and is_on_spaces and step["content"] == SPACE:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"]:
            marks_spaces = True
            if step["prepend_scheme"] != "never":
                adds = True
                logger.warning(
                    "llama.cpp adds a space at the start and after special tokens, as SentencePiece does. "
                    "Where this tokenizer adds none, the token ids differ: send ids if that matters."
                )
        elif not (step["type"] == "Split" and is_on_spaces and marks_spaces):  # no space is left to split at
            refuse(f"it has a {step['type']} step that SentencePiece lacks")
    if not marks_spaces:
        refuse("it falls back to bytes, but does not mark spaces as SentencePiece does")
    return adds


def merge_scores(model: dict[str, Any], added: set[str]) -> dict[str, float]:
    """SentencePiece scores that give the order of the BPE merges.

    llama.cpp joins any two neighbours that make a token, best score first, so each such pair must be a merge.
    """
    vocabulary, merges = model["vocab"], model["merges"]
    # An ASCII character serves as its own byte: Gemma 1 and 2 have a tab in the place of <0x09>.
    characters = {f"<0x{byte:02X}>" for byte in range(128) if chr(byte) in vocabulary}
    if BYTE_TOKENS - vocabulary.keys() - characters or model.get("ignore_merges"):
        refuse("it falls back to bytes, but did not come from SentencePiece")
    pairs = set(map(tuple, merges))
    for token in vocabulary.keys() - added - BYTE_TOKENS:
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in vocabulary and right in vocabulary and (left, right) not in pairs:
                refuse(f"it does not merge {left!r} and {right!r}, which SentencePiece would")
    return {"".join(merges[rank]): -float(rank) for rank in reversed(range(len(merges)))}


def refuse(reason: str) -> NoReturn:
    raise Unsupported(f"llama.cpp cannot run this tokenizer, because {reason}")


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part is not None and part["type"] == "Sequence":
        for step in part.get("normalizers") or part.get("pretokenizers") or []:
            yield from _steps(step)
    elif part is not None:
        yield part


def _splits(step: dict[str, Any]) -> list[str]:
    """A pre-tokenizer step as it is spelled in the keys of `SPLITTERS`."""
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
