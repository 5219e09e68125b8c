"""The architectures that llama.cpp computes as transformers does, and the metadata that describes them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, Keys
from transformers import PreTrainedModel

from hf_qat.targets.base import Unsupported
from hf_qat.targets.decoders import head_size, require_values
from hf_qat.targets.gguf.rope import rope_metadata

# llama.cpp has only the tanh form, from an fp16 table. The exact form is as close to it as that rounding.
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
_LLAMA = {"hidden_act": ("silu", "swish")}
_GEMMA = {"attention_bias": (False,), "use_bidirectional_attention": (None, False)}
_GEMMA3 = {**_GEMMA, "hidden_activation": _GELU, "attn_logit_softcapping": (None,)}
_QWEN3 = {**_LLAMA, "attention_bias": (False,)}
_SCALING_MLPS = (MODEL_ARCH.LLAMA, MODEL_ARCH.QWEN3, MODEL_ARCH.QWEN3MOE)
OUTLIERS_BEFORE_HEAD = ("gpt2",)
"""The model types in which a few inputs of the head are hundreds of times larger than the rest.

llama.cpp rounds the inputs of a quantized tensor to 8 bits, and the others in an outlier's block are lost.
For a head in one of llama.cpp's own grids, calibration silences the outliers. On the int grid such a head
stays in float by default, and is otherwise written as exact fp32 values.
"""


@dataclass(frozen=True)
class Family:
    """One of llama.cpp's architectures, and what its code assumes of a model."""

    architecture: MODEL_ARCH
    fixed: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Config fields that llama.cpp has no setting for, with the values that it assumes."""
    window_period: int = 0
    """In each run of this many layers, all but the last have a sliding window. 0 means that none has."""
    layers_of_27b: int = 0
    """The depth by which llama.cpp recognises Gemma's 27B size, whose attention is scaled differently."""

    @property
    def name(self) -> str:
        return MODEL_ARCH_NAMES[self.architecture]

    @property
    def is_gemma(self) -> bool:
        return self.architecture in (MODEL_ARCH.GEMMA, MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3)

    def interleaves(self, module: str) -> bool:
        """Whether llama.cpp wants the module's rows in the order of `interleave_halves`."""
        return self.architecture == MODEL_ARCH.LLAMA and module.endswith((".q_proj", ".k_proj"))

    def ignores_scale_of(self, tensor: str, tensors: Collection[str]) -> bool:
        """Whether llama.cpp would miss or misapply NVFP4's tensor scale for one of a file's `tensors`."""
        if ".ffn_" in tensor:  # there it multiplies the bias too
            return self.architecture not in _SCALING_MLPS or tensor.replace(".weight", ".bias") in tensors
        return "_embd." in tensor

    def adds_one_to(self, module: str) -> bool:
        """Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight."""
        return self.is_gemma and module.endswith("norm")


FAMILIES = {
    "LlamaForCausalLM": Family(MODEL_ARCH.LLAMA, _LLAMA),
    "MistralForCausalLM": Family(MODEL_ARCH.LLAMA, _LLAMA),
    "MixtralForCausalLM": Family(MODEL_ARCH.LLAMA, _LLAMA),
    "Qwen2ForCausalLM": Family(MODEL_ARCH.QWEN2, _LLAMA),
    "Qwen3ForCausalLM": Family(MODEL_ARCH.QWEN3, _QWEN3),
    "Qwen3MoeForCausalLM": Family(
        MODEL_ARCH.QWEN3MOE,
        {**_QWEN3, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    ),
    "Phi3ForCausalLM": Family(MODEL_ARCH.PHI3, _LLAMA),
    "GemmaForCausalLM": Family(MODEL_ARCH.GEMMA, {**_GEMMA, "hidden_act": _GELU}),
    "Gemma2ForCausalLM": Family(MODEL_ARCH.GEMMA2, {**_GEMMA, "hidden_activation": _GELU}, 2, 46),
    "Gemma3ForCausalLM": Family(MODEL_ARCH.GEMMA3, _GEMMA3, 6, 62),
    # This class ignores a cap on the logits, and llama.cpp would apply it.
    "Gemma3ForConditionalGeneration": Family(
        MODEL_ARCH.GEMMA3, {**_GEMMA3, "final_logit_softcapping": (None,)}, 6, 62
    ),
    "GPT2LMHeadModel": Family(
        MODEL_ARCH.GPT2,
        {
            "activation_function": _GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
    ),
}


def family_of(model: PreTrainedModel) -> Family:
    """The model's entry in `FAMILIES`. Raises `Unsupported` if llama.cpp would compute it differently."""
    name, config = type(model).__name__, model.config.get_text_config()
    if name not in FAMILIES:
        raise Unsupported(
            "The GGUF export holds causal Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Phi-3, Gemma and "
            f"GPT-2 models, not a {name}"
        )
    if model.is_remote_code():
        raise Unsupported(f"llama.cpp would run its own {name}, and this model has other code")
    family = FAMILIES[name]
    require_values("llama.cpp", model, {**family.fixed, **gemma_assumptions(config, family)})
    if family.is_gemma and not model.all_tied_weights_keys:
        raise Unsupported(f"llama.cpp runs a {name} only with a tied head")
    if family.architecture == MODEL_ARCH.GEMMA2 and not all(_softcaps(config).values()):
        raise Unsupported(f"llama.cpp always caps the logits of a {name}")
    has_no_head_dim = family.architecture in (MODEL_ARCH.QWEN2, MODEL_ARCH.PHI3)
    if has_no_head_dim and head_size(config) != _width_per_head(config):
        raise Unsupported(f"llama.cpp has no head_dim for a {name}")
    return family


def model_metadata(config: Any, family: Family) -> dict[str, Any]:
    """The config as GGUF metadata. Raises `Unsupported` for a RoPE that llama.cpp lacks."""
    metadata = {
        Keys.LLM.CONTEXT_LENGTH: context_length(config, family),
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
    }
    if family.architecture == MODEL_ARCH.GPT2:
        metadata[Keys.LLM.FEED_FORWARD_LENGTH] = config.n_inner or 4 * config.hidden_size
        metadata[Keys.Attention.LAYERNORM_EPS] = float(config.layer_norm_epsilon)
    else:
        metadata |= {
            Keys.LLM.VOCAB_SIZE: config.vocab_size,
            Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
            Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
            Keys.Attention.KEY_LENGTH: head_size(config),
            Keys.Attention.VALUE_LENGTH: head_size(config),
            Keys.Attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps),
            **rope_metadata(config, family.architecture, head_size(config)),
        }
    if config.model_type in ("mixtral", "qwen3_moe"):
        metadata[Keys.LLM.EXPERT_COUNT] = config.num_experts
        metadata[Keys.LLM.EXPERT_USED_COUNT] = config.num_experts_per_tok
    if family.architecture == MODEL_ARCH.QWEN3MOE:
        metadata[Keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = config.moe_intermediate_size
    if family.window_period:
        metadata[Keys.Attention.SLIDING_WINDOW] = config.sliding_window
        metadata |= {key: float(cap) for key, cap in _softcaps(config).items() if cap}
    return {key.format(arch=family.name): value for key, value in metadata.items()}


def context_length(config: Any, family: Family) -> int:
    """The context to declare. It ends at a sliding window that the model has and llama.cpp lacks."""
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if has_window and not family.window_period else None
    return min(config.max_position_embeddings, window or config.max_position_embeddings)


def _width_per_head(config: Any) -> int:
    return config.hidden_size // config.num_attention_heads


def _softcaps(config: Any) -> dict[str, float | None]:
    return {
        Keys.LLM.ATTN_LOGIT_SOFTCAPPING: config.attn_logit_softcapping,
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: config.final_logit_softcapping,
    }


def gemma_assumptions(config: Any, family: Family) -> dict[str, tuple[Any, ...]]:
    """Like `Family.fixed`, for the fields of Gemma 2 and 3 that llama.cpp derives from the depth."""
    if not family.window_period:
        return {}
    depth = config.num_hidden_layers
    kinds = [
        "sliding_attention" if (n + 1) % family.window_period else "full_attention" for n in range(depth)
    ]
    divisor = _width_per_head(config) if depth == family.layers_of_27b else head_size(config)
    return {"layer_types": (kinds,), "query_pre_attn_scalar": (divisor,)}
