"""Reads a GGUF export back as a transformers model, by inverting the tables that wrote it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from gguf import MODEL_ARCH, GGMLQuantizationType, Keys
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from hf_qat.integrations.private_names import meta_model
from hf_qat.layers.experts import fused_parts, fused_tensor, split_experts
from hf_qat.targets.base import Unsupported
from hf_qat.targets.decoders import head_size
from hf_qat.targets.gguf.container import GGUFFile, as_stored, scale_name
from hf_qat.targets.gguf.families import FAMILIES, Family, gemma_assumptions, model_metadata
from hf_qat.targets.gguf.generation import read_generation
from hf_qat.targets.gguf.rope import DIVISORS_NAME, LONGROPE_NAMES, separate_halves
from hf_qat.targets.gguf.tensors import is_stack, tensor_names


class GGUFModel:
    """A GGUF file as a transformers model. Opening reads only the header, and may raise `Unsupported`."""

    def __init__(self, path: Path, attn_implementation: str | None = None) -> None:
        self._file = GGUFFile(path)
        self.metadata = self._file.metadata
        model_class, self._family = _family_in(self.metadata)
        config = model_class.config_class(**self._config_fields())
        config.update({key: value for key, (value,) in gemma_assumptions(config, self._family).items()})
        self._require_all_metadata_used(config)
        if DIVISORS_NAME in self._file.shapes:
            config.rope_parameters = self._rope_with_divisors(config)
        self.skeleton = meta_model(
            model_class, config, dtype=torch.float32, attn_implementation=attn_implementation
        )
        self.skeleton.generation_config = read_generation(self.metadata)
        self._split = meta_model(model_class, config, dtype=torch.float32)
        split_experts(self._split)
        self._members = self._members_of_tensors()

    def tensors(self) -> dict[str, Tensor]:
        """The dequantized weights in fp32, under transformers' names and in its row order."""
        tensors = {}
        for stored, names in self._members.items():
            for name, values in zip(names, self._file.values(stored).chunk(len(names)), strict=True):
                module = name.rpartition(".")[0]
                if self._family.interleaves(module):
                    values = separate_halves(values, head_size(self.skeleton.config))
                elif self._family.adds_one_to(module):
                    values = values - 1
                tensors[name] = values.T.contiguous() if self._is_transposed(name) else values
        for whole, parts in fused_parts(self._split).items():
            tensors[whole] = fused_tensor(self._split, whole, {part: tensors.pop(part) for part in parts})
        return tensors

    def _is_transposed(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return leaf == "weight" and isinstance(self._split.get_submodule(module), Conv1D)

    def _value(self, key: str, *default: Any) -> Any:
        """The metadata under a key of the architecture. Without a default, a missing one is a `KeyError`."""
        key = key.format(arch=self._family.name)
        return self.metadata.get(key, *default) if default else self.metadata[key]

    def _config_fields(self) -> dict[str, Any]:
        family, value = self._family, self._value
        width, heads = value(Keys.LLM.EMBEDDING_LENGTH), value(Keys.Attention.HEAD_COUNT)
        fields = {
            **{key: values[0] for key, values in family.fixed.items() if values[0] is not None},
            "vocab_size": len(self.metadata[Keys.Tokenizer.LIST]),
            "max_position_embeddings": value(Keys.LLM.CONTEXT_LENGTH),
            "hidden_size": width,
            "num_hidden_layers": value(Keys.LLM.BLOCK_COUNT),
            "num_attention_heads": heads,
            "tie_word_embeddings": "output.weight" not in self._file.shapes,
            "bos_token_id": self.metadata.get(Keys.Tokenizer.BOS_ID),
            "eos_token_id": self.metadata.get(Keys.Tokenizer.EOS_ID),
        }
        if family.architecture == MODEL_ARCH.GPT2:
            return fields | {
                "n_inner": value(Keys.LLM.FEED_FORWARD_LENGTH),
                "layer_norm_epsilon": value(Keys.Attention.LAYERNORM_EPS),
            }
        fields |= {
            "intermediate_size": value(Keys.LLM.FEED_FORWARD_LENGTH),
            "num_key_value_heads": value(Keys.Attention.HEAD_COUNT_KV),
            "head_dim": value(Keys.Attention.KEY_LENGTH, width // heads),
            "rms_norm_eps": value(Keys.Attention.LAYERNORM_RMS_EPS),
            "rope_parameters": self._rope(),
        }
        if family.architecture == MODEL_ARCH.LLAMA:
            fields["attention_bias"] = "blk.0.attn_q.bias" in self._file.shapes
            fields["mlp_bias"] = "blk.0.ffn_up.bias" in self._file.shapes
        if experts := value(Keys.LLM.EXPERT_COUNT, None):
            fields["num_experts" if family.architecture == MODEL_ARCH.QWEN3MOE else "num_local_experts"] = (
                experts
            )
            fields["num_experts_per_tok"] = value(Keys.LLM.EXPERT_USED_COUNT)
        if family.architecture == MODEL_ARCH.QWEN3MOE:
            fields["moe_intermediate_size"] = value(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH)
        if family.architecture == MODEL_ARCH.PHI3:
            fields["pad_token_id"] = None
            fields["original_max_position_embeddings"] = value(
                Keys.Rope.SCALING_ORIG_CTX_LEN, fields["max_position_embeddings"]
            )
        if family.window_period:
            fields["sliding_window"] = value(Keys.Attention.SLIDING_WINDOW)
            fields["final_logit_softcapping"] = value(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, None)
            fields["attn_logit_softcapping"] = value(Keys.LLM.ATTN_LOGIT_SOFTCAPPING, None)
        return fields

    def _rope(self) -> dict[str, Any]:
        value = self._value
        rope = {
            "rope_type": value(Keys.Rope.SCALING_TYPE, "default"),
            "rope_theta": value(Keys.Rope.FREQ_BASE),
            "factor": value(Keys.Rope.SCALING_FACTOR, None),
            "original_max_position_embeddings": value(Keys.Rope.SCALING_ORIG_CTX_LEN, None),
        }
        rope = {key: each for key, each in rope.items() if each is not None}
        if self._family.architecture == MODEL_ARCH.PHI3:
            rope["partial_rotary_factor"] = value(Keys.Rope.DIMENSION_COUNT) / value(
                Keys.Attention.KEY_LENGTH
            )
            if attention_factor := value(Keys.Rope.SCALING_ATTN_FACTOR, None):
                rope |= {key: self._file.values(name).tolist() for key, name in LONGROPE_NAMES.items()}
                rope |= {"rope_type": "longrope", "factor": 1.0, "attention_factor": attention_factor}
        if self._family.architecture != MODEL_ARCH.GEMMA3:
            return rope
        local = {"rope_type": "default", "rope_theta": value(Keys.Rope.FREQ_BASE_SWA)}
        return {"full_attention": rope, "sliding_attention": local}

    def _rope_with_divisors(self, config: Any) -> dict[str, Any]:
        """RoPE parameters with the file's divisor for each frequency, which only "longrope" can express."""
        if config.rope_parameters.get("rope_type") != "default":
            raise Unsupported(f"it has both {DIVISORS_NAME} and other RoPE scaling")
        divisors = self._file.values(DIVISORS_NAME).tolist()
        return config.rope_parameters | {
            **{"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors},
            **{"factor": 1.0, "original_max_position_embeddings": config.max_position_embeddings},
        }

    def _require_all_metadata_used(self, config: Any) -> None:
        """Refuses a key of the architecture that the config ignores, by exporting the config again."""
        again = model_metadata(config, self._family)
        for key, value in self.metadata.items():
            if key.startswith(f"{self._family.name}.") and as_stored(again.get(key)) != value:
                raise Unsupported(f"it sets {key} to {value!r}")

    def _members_of_tensors(self) -> dict[str, list[str]]:
        """The model's parameters in each of the file's tensors."""
        names, members = tensor_names(self._split), defaultdict(list)
        for name, _ in self._split.named_parameters():
            members[names[name]].append(name)
        for stored, (name, *others) in members.items():
            tensor = self._split.get_parameter(name)
            shape = tuple((tensor.T if self._is_transposed(name) else tensor).shape)
            shape = (1 + len(others), *shape) if is_stack(stored) else shape
            if self._file.shapes.get(stored) != shape:
                raise Unsupported(f"it lacks the tensor {stored} of shape {list(shape)}")
        has_longrope = self._value(Keys.Rope.SCALING_ATTN_FACTOR, None)
        known = {*members, *(LONGROPE_NAMES.values() if has_longrope else [DIVISORS_NAME])}
        known |= {
            scale_name(name)
            for name, kind in self._file.kinds.items()
            if kind == GGMLQuantizationType.NVFP4 and not self._family.ignores_scale_of(name, members)
        }
        if unknown := sorted(self._file.shapes.keys() - known):
            raise Unsupported(f"it has the tensor {unknown[0]}")
        return members


def _family_in(metadata: dict[str, Any]) -> tuple[Any, Family]:
    """The first model class that is exported as the file's architecture: a Mistral is read as a Llama."""
    architecture = metadata[Keys.General.ARCHITECTURE]
    names = [name for name, family in FAMILIES.items() if family.name == architecture]
    if not names:
        raise Unsupported(f"its architecture is {architecture!r}")
    name = "MixtralForCausalLM" if Keys.LLM.EXPERT_COUNT.format(arch="llama") in metadata else names[0]
    return getattr(transformers, name), FAMILIES[name]
