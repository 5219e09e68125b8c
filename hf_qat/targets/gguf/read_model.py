"""Reads a GGUF export back as a transformers model, by inverting the tables that wrote it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from gguf import MODEL_ARCH, Keys, TensorNameMap
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from hf_qat.integrations.private_names import meta_model
from hf_qat.targets.base import Unsupported
from hf_qat.targets.gguf.container import GGUFFile, as_stored
from hf_qat.targets.gguf.families import FAMILIES, Family, gemma_assumptions, head_size, model_metadata
from hf_qat.targets.gguf.generation import read_generation
from hf_qat.targets.gguf.rope import DIVISORS_NAME, separate_halves


class GGUFModel:
    """A GGUF file as a transformers model. Opening reads only the header, and may raise `Unsupported`."""

    def __init__(self, path: Path, attn_implementation: str | None = None) -> None:
        self._file = GGUFFile(path)
        self.metadata = self._file.metadata
        model_class, self._family = _family_named(self.metadata[Keys.General.ARCHITECTURE])
        config = model_class.config_class(**self._config_fields())
        config.update({key: value for key, (value,) in gemma_assumptions(config, self._family).items()})
        self._require_all_metadata_used(config)
        if DIVISORS_NAME in self._file.shapes:
            config.rope_parameters = self._rope_with_divisors(config)
        self.skeleton = meta_model(
            model_class, config, dtype=torch.float32, attn_implementation=attn_implementation
        )
        self.skeleton.generation_config = read_generation(self.metadata)
        self._names = self._tensor_names()

    def tensors(self) -> dict[str, Tensor]:
        """The dequantized weights in fp32, under transformers' names and in its row order."""
        tensors = {}
        for name, stored in self._names.items():
            module, values = name.rpartition(".")[0], self._file.values(stored)
            if self._family.interleaves(module):
                values = separate_halves(values, head_size(self.skeleton.config))
            elif self._family.adds_one_to(module):
                values = values - 1
            tensors[name] = values.T.contiguous() if self._is_transposed(name) else values
        return tensors

    def _is_transposed(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return leaf == "weight" and isinstance(self.skeleton.get_submodule(module), Conv1D)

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

    def _tensor_names(self) -> dict[str, str]:
        """The file's name for each of the model's tensors."""
        theirs = TensorNameMap(self._family.architecture, self.skeleton.config.num_hidden_layers)
        names = {}
        for name, tensor in self.skeleton.named_parameters():
            names[name] = stored = theirs.get_name(name, try_suffixes=(".weight", ".bias")) or name
            shape = tuple((tensor.T if self._is_transposed(name) else tensor).shape)
            if self._file.shapes.get(stored) != shape:
                raise Unsupported(f"it lacks the tensor {stored} of shape {list(shape)}")
        if unknown := sorted(self._file.shapes.keys() - {*names.values(), DIVISORS_NAME}):
            raise Unsupported(f"it has the tensor {unknown[0]}")
        return names


def _family_named(architecture: str) -> tuple[Any, Family]:
    """The first model class that is exported as this architecture: a Mistral is read back as a Llama."""
    for name, family in FAMILIES.items():
        if family.name == architecture:
            return getattr(transformers, name), family
    raise Unsupported(f"its architecture is {architecture!r}")
