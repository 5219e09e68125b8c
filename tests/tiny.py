"""Tiny models of real architectures, and text for them."""

import copy
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    PreTrainedTokenizerFast,
    TrainingArguments,
)

from hf_qat.grids.quantize import quantize
from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.layers.base import QuantizedLayer, find_layers

VOCABULARY = 257
SOME_GRIDS = ("iq4_nl", "q4_k", "nvfp4")
"""For slow tests: a table of levels, scales and minima on two levels, and a scale for the tensor."""
_SHARED = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "max_position_embeddings": 64}
_LLAMA = {**_SHARED, **_TOKENS, "intermediate_size": 128, "num_key_value_heads": 2, "initializer_range": 0.1}
_MOE = {**_LLAMA, "intermediate_size": 64, "num_experts_per_tok": 2, "head_dim": 16}
MIXTURES = {
    "mixtral": ("mixtral", {**_MOE, "num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {**_MOE, "num_experts": 4, "moe_intermediate_size": 32}),
    "gpt_oss": ("gpt_oss", {**_MOE, "num_local_experts": 4, "sliding_window": 8}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_LLAMA,
            **{"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16},
            **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1},
            **{"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1},
            **{"num_experts_per_tok": 2, "moe_intermediate_size": 32},
        },
    ),
}
ARCHITECTURES = {
    "llama": ("llama", {**_LLAMA, "tie_word_embeddings": True}),
    "llama-untied": (
        "llama",
        {**_LLAMA, "tie_word_embeddings": False, "mlp_bias": True, "attention_bias": True},
    ),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 16}),
    "gemma": ("gemma", {**_LLAMA, "head_dim": 16}),
    "gemma2": ("gemma2", {**_LLAMA, "head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 2.0}),
    "gpt2": ("gpt2", {**_SHARED, **_TOKENS, "initializer_range": 0.1}),
    "opt": ("opt", {**_SHARED, **_TOKENS, "ffn_dim": 128, "word_embed_proj_dim": 32, "init_std": 0.1}),
    "bert": (
        "bert",
        {**_SHARED, "intermediate_size": 128, "max_position_embeddings": 64, "initializer_range": 0.1},
    ),
}
_QWEN3_5 = {
    **_LLAMA,
    **{"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
HYBRIDS = {"qwen3_5_text": ("qwen3_5_text", _QWEN3_5)}
IMAGE_TOKEN = 0
"""`tokens` never draws it. An image of 16 by 16 pixels takes four."""
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 8}
_VIT = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
MULTIMODAL = {
    "gemma3_vision": (
        "gemma3",
        {
            "text_config": {**_LLAMA, "head_dim": 16, "sliding_window": 8},
            "vision_config": {**_VIT, "vision_use_head": False},
            **{"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
            **{"boi_token_index": 1, "eoi_token_index": 2},
        },
    ),
    "llava": (
        "llava",
        {
            "text_config": {"model_type": "llama", **_LLAMA},
            "vision_config": {"model_type": "clip_vision_model", **_VIT},
            **{"image_token_index": IMAGE_TOKEN, "image_seq_length": 4},
        },
    ),
    "qwen3_5_vision": (
        "qwen3_5",
        {
            "text_config": _QWEN3_5,
            "vision_config": {
                **_TOWER,
                **{"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16},
            },
            "image_token_id": IMAGE_TOKEN,
        },
    ),
}


def auto_class(architecture):
    if architecture in MULTIMODAL:
        return AutoModelForImageTextToText
    return AutoModelForMaskedLM if architecture == "bert" else AutoModelForCausalLM


def build(architecture, seed=0, **changes):
    kind, fields = copy.deepcopy({**ARCHITECTURES, **MIXTURES, **HYBRIDS, **MULTIMODAL}[architecture])
    torch.manual_seed(seed)
    model = auto_class(architecture).from_config(
        transformers.AutoConfig.for_model(kind, **{**fields, **changes})
    )
    with torch.no_grad():  # zeros and ones would hide a lost bias or norm
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("_bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def tokenizer():
    """One token to a byte."""
    core = _byte_tokenizer(["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", eos_token="<end>")


TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
THINKING_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'assistant' and loop.last %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}(){% endif %}{% endif %}"
)
"""Like Qwen3's, it shows only the last reply's reasoning, and reads `enable_thinking`."""
BOS = 1
"""Of `bos_tokenizer`, in the place of the exclamation mark."""


def chat_tokenizer(template=TEMPLATE):
    made = tokenizer()
    made.chat_template = template
    return made


def bos_tokenizer(template="{{ bos_token }}" + TEMPLATE):
    """It puts <s> before every text, as Gemma's and Llama's do."""
    core = _byte_tokenizer(["<end>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())[1:]])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<end>", chat_template=template
    )


def _byte_tokenizer(symbols):
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def tokens(rows=2, length=16, seed=0):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def dataset(rows=16, length=16, seed=1):
    return [{"input_ids": row, "labels": row} for row in tokens(rows, length, seed)]


def batches(count=8, rows=4, length=32):
    return [{"input_ids": tokens(rows, length, seed=100 + index)} for index in range(count)]


def sentences(count, seed=0):
    choose = random.Random(seed).choice
    parts = (
        ["The cat", "A dog", "One bird"],
        ["sees", "likes", "follows"],
        ["the moon", "a river", "my hat"],
    )
    return [f"{' '.join(map(choose, parts))} on day {index}." for index in range(count)]


def arguments(folder, **changes):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "save_strategy": "no",
    }
    return TrainingArguments(str(folder), **{"use_cpu": True, "disable_tqdm": True, **defaults, **changes})


@torch.no_grad()
def logits(model, rows=None):
    return model.eval()(input_ids=(tokens() if rows is None else rows).to(model.device)).logits.float().cpu()


def kl(teacher, student, rows=None):
    rows = tokens(16, 32, seed=7) if rows is None else rows
    expected, actual = (logits(model, rows).log_softmax(-1) for model in (teacher, student))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


@torch.no_grad()
def disturb(model):
    """Moves everything trainable, as training would."""
    torch.manual_seed(5)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def weights(model):
    """The `[out, in]` weight of each quantized layer."""
    return {
        name: layer.quantized().dequantize() for name, layer in find_layers(model, QuantizedLayer).items()
    }


def round_to_nearest(weight, scheme):
    params = scheme.grid.round_to_nearest(weight)
    return QuantizedWeight(quantize(weight, scheme.grid.rounding_scales(params)), params, scheme)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
