"""The tiny models and tokenizers that only the exports need."""

import copy
import json
from itertools import cycle, islice

import torch
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GemmaTokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from benchmarks.export.llama_cpp import MIXED_TEXT
from tests import tiny

_LIKE_LLAMA = {
    "mistral": {"sliding_window": None, "head_dim": 32},
    "phi3": {},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 6},
}
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PHI4_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
_LLAMA3 = {**_SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
_LOCAL = {"rope_type": "default", "rope_theta": 10.0}
_LONG = {
    **{"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    **{"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 4.0, 6.0, 8.0]},
}
GGUF_FAMILIES = [
    ("llama", {}),
    ("llama-untied", {}),
    ("llama", {"rope_parameters": _LLAMA3}),
    ("llama", {"rope_parameters": _LINEAR}),
    ("llama", {"rope_parameters": {**_SCALED, "rope_type": "yarn"}}),
    ("llama", {"rope_parameters": {**_LINEAR, "rope_type": "dynamic"}}),
    ("mistral", {}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 32}),
    ("qwen3", {"rope_parameters": {**_SCALED, "rope_type": "yarn"}}),
    ("gemma", {}),
    ("gemma2", {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.0}),
    ("gemma3_text", {"rope_parameters": {"full_attention": _LINEAR, "sliding_attention": _LOCAL}}),
    ("gemma3_vision", {}),
    ("gpt2", {}),
    ("mixtral", {}),
    ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 32, "moe_intermediate_size": 128}),
    ("phi3", {"tie_word_embeddings": False}),
    ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": 16}),
    (
        "phi3",
        {"rope_parameters": _LONG, "original_max_position_embeddings": 256, "max_position_embeddings": 4096},
    ),
]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
"""Widths that the super-blocks of K-quants divide."""
DEEP_AND_WIDE = {**WIDE, "num_hidden_layers": 2}
TOKENIZERS = ["gpt2", "smollm", "qwen", "llama3", "tekken", "phi4", "llama2", "phi3", "gemma", "gemma-tab"]


def added_token(kind):
    return AddedToken("<tool>", rstrip=kind == "phi3", normalized=False)


def in_parts(ids):
    """A prompt, and then steps of one token."""
    return [part.tolist() for part in ids.tensor_split([-3, -2, -1])]


def everywhere(grid):
    """The settings that give a Llama's embeddings and head the grid too."""
    return {
        "grid": grid,
        "embedding_bits": 4,
        "overrides": {"embed_tokens": {"grid": grid}, "lm_head": {"grid": grid}},
    }


def with_nvfp4(architecture, changes):
    """The int grid, but NVFP4 in the head and the second block where llama.cpp applies its tensor scale."""
    patterns = ["1.*attn"]
    if architecture in ("llama", "mistral", "qwen3", "mixtral", "qwen3_moe"):
        patterns.append("1.mlp")
    if architecture in ("llama-untied", "qwen2", "qwen3", *tiny.MIXTURES) or "tie_word_embeddings" in changes:
        patterns.append("lm_head")
    return {
        "group_size": 32,
        "embedding_bits": 8,
        "overrides": {each: {"grid": "nvfp4"} for each in patterns},
    }


def mixing(grids, start=0):
    """The settings that deal the grids out to the embeddings, the head and the layers of DEEP_AND_WIDE."""
    parts = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    names = ["embed_tokens", "lm_head", *(f"layers.{block}.{x}_proj" for block in (0, 1) for x in parts)]
    dealt = zip(names, islice(cycle(grids), start, None), strict=False)
    return {"embedding_bits": 4, "overrides": {name: {"grid": grid} for name, grid in dealt}}


def build(architecture, **changes):
    changes = copy.deepcopy(changes)
    if architecture == "gemma3_vision":
        text = tiny.MULTIMODAL[architecture][1]["text_config"] | _LIKE_LLAMA["gemma3_text"]
        return tiny.build(architecture, text_config=text | changes)
    if architecture in ("mixtral", "qwen3_moe"):  # so that each expert has another tensor scale
        model = tiny.build(architecture, **changes)
        model.model.layers[1].mlp.experts.down_proj.data *= torch.tensor([1, 0.5, 2, 0.25]).view(4, 1, 1)
        return model
    if architecture not in _LIKE_LLAMA:
        return tiny.build(architecture, **changes)
    torch.manual_seed(0)
    fields = {**tiny.ARCHITECTURES["llama"][1], **_LIKE_LLAMA[architecture], **changes}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **fields)).eval()


def tokenizer(kind):
    """Its merges are learned across word boundaries, so that a wrong way of splitting changes the ids."""
    if kind in ("llama2", "phi3", "gemma", "gemma-tab"):
        return _sentencepiece(kind)
    raw_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary, merges = _learn(raw_bytes, MIXED_TEXT, ["<s>", "</s>"], pre_tokenizers.ByteLevel.alphabet())
    if kind == "qwen":
        return Qwen2Tokenizer(vocab=vocabulary, merges=merges)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt2": [words],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), words],
        "llama3": [pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated"), raw_bytes],
        "phi4": [pre_tokenizers.Split(Regex(_PHI4_WORDS), "removed", invert=True), raw_bytes],
        "tekken": [pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated"), raw_bytes],
    }
    is_recent = kind in ("llama3", "tekken")
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=is_recent))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps[kind]), decoders.ByteLevel()
    if is_recent:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def _sentencepiece(kind):
    """As transformers converts one: every cut of a token into two tokens is a merge."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"] if "gemma" in kind else ["<unk>", "<s>", "</s>"]
    specials += [f"<0x{byte:02X}>" for byte in range(256)]
    if kind == "gemma-tab":  # as in Gemma 1 and 2
        specials[specials.index("<0x09>")] = "\t"
    known = "".join(letter for letter in MIXED_TEXT if ord(letter) < 0x3000)  # the rest falls back to bytes
    vocabulary, _ = _learn(pre_tokenizers.Metaspace(split=False), known, specials, [])
    cuts = (
        (token[:cut], token[cut:]) for token in sorted(vocabulary, key=vocabulary.get) for cut in range(99)
    )
    merges = [pair for pair in cuts if all(part in vocabulary for part in pair)]
    if kind == "phi3":  # its markers swallow the spaces that follow them
        core = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.decoder = LlamaTokenizer().backend_tokenizer.decoder
        core.add_special_tokens(["<unk>", "<s>", "<|endoftext|>", AddedToken("</s>", rstrip=True)])
        return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<|endoftext|>")
    if kind != "llama2":
        return GemmaTokenizer(vocab=vocabulary, merges=merges)
    return LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


def _learn(splitter, text, specials, alphabet):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        special_tokens=specials, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    core.train_from_iterator([text], trainer)
    learned = json.loads(core.to_str())["model"]
    return learned["vocab"], [tuple(pair) for pair in learned["merges"]]
