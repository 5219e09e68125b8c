"""Finds the architectures that vLLM loads once they are quantized, and rewrites the target's list of them."""

import shutil
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.models.auto import modeling_auto as auto

from benchmarks.architectures.configs import tiny_configs
from benchmarks.serving.saving import prepare, save_pair, save_source
from benchmarks.serving.verdicts import fault_of, read_with_vllm, registered_classes
from hf_qat.errors import first_line
from hf_qat.layers.roles import FUSED
from hf_qat.serialization.compressed_tensors import compressed_tensors_obstacle
from hf_qat.targets import vllm_architectures
from hf_qat.targets.vllm import architecture_of

_FOR_POOLING = ("bert", "roberta", "xlm-roberta", "llama", "mistral", "qwen2", "qwen3")
_CLASSIFIERS = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
_KINDS: dict[Any, dict[str, str]] = {
    AutoModelForCausalLM: auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    AutoModelForImageTextToText: auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    AutoModelForSequenceClassification: {kind: _CLASSIFIERS[kind] for kind in _FOR_POOLING},
    AutoModel: {kind: auto.MODEL_MAPPING_NAMES[kind] for kind in _FOR_POOLING},
}
# Fields that vLLM reads from the published configs, and that transformers' defaults lack.
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "lfm2": {"block_dim": 64, "block_ff_dim": 64, "conv_dim": 64},
    "xlm-roberta": {"position_embedding_type": "absolute"},
}
_MOST_PARAMETERS = 8_000_000
_MODULE = '''"""The model types and classes that vLLM loads. `make vllm-check ARGS=--sweep` writes it."""

_NAMES = """
{}
"""
ARCHITECTURES = frozenset(_NAMES.split())
'''


def sweep(model_types: list[str], scratch: Path, python: str, log: Path) -> bool:
    """Whether one of the classes that load fuses layers which the target's table does not."""
    faults: dict[str, str | None] = {}
    registered = registered_classes(python)
    for auto_class, kinds in _KINDS.items():
        for kind in (kind for kind in kinds if kind in model_types or not model_types):
            # vLLM makes a classifier out of any causal model that it has.
            if {kinds[kind], kinds[kind].replace("SequenceClassification", "CausalLM")} & registered:
                if (original := _tiny_model(auto_class, kind)) is None:
                    faults[f"{kind}:{kinds[kind]}"] = "no tiny model"
                elif (name := architecture_of(original)) not in faults:
                    faults[name] = _save(original, scratch / name)
    saved, unknown = [name for name, fault in faults.items() if not fault], []
    for name, verdict in zip(saved, read_with_vllm(python, [scratch / n for n in saved], log), strict=True):
        faults[name] = fault_of(verdict)
        for parts in [] if faults[name] else verdict["fused"]:
            if not any(set(parts) <= set(fused) for fused in FUSED):
                unknown.append(f"{name} fuses {', '.join(parts)}, which FUSED lacks.")
    print(*(f"{name:64}{faults[name] or 'loads'}" for name in sorted(faults)), *unknown, sep="\n")
    untried = vllm_architectures.ARCHITECTURES - faults.keys() if model_types else set()
    names = " ".join(sorted({*untried, *(name for name, fault in faults.items() if not fault)}))
    Path(vllm_architectures.__file__).write_text(
        _MODULE.format(textwrap.fill(names, 110, break_on_hyphens=False)), encoding="utf-8"
    )
    return bool(unknown)


def _tiny_model(auto_class: Any, model_type: str) -> PreTrainedModel | None:
    with suppress(Exception):
        for config in tiny_configs(model_type):
            vars(config.get_text_config()).update(_AS_PUBLISHED.get(model_type, {}))
            with suppress(Exception):
                with torch.device("meta"):
                    size = auto_class.from_config(config).num_parameters()
                if size <= _MOST_PARAMETERS:
                    torch.manual_seed(0)
                    return auto_class.from_config(config)
    return None


def _save(original: PreTrainedModel, folder: Path) -> str | None:
    """Why there is nothing for vLLM to try, if so."""
    try:
        save_source(original, folder, None)
        model = prepare(original, folder, {})
        if obstacle := compressed_tensors_obstacle(model):
            return f"our own layout, because {obstacle}"
        save_pair(original, model, folder, {})
        shutil.rmtree(folder / "source")
    except Exception as error:
        return f"not saved: {first_line(error)[:160]}"
    return None
