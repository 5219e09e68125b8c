"""Loading a mixture of experts, whose float files hold the experts either apart or fused."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from hf_qat.layers.experts import find_experts, fused_parts
from hf_qat.layers.plan import Plan
from hf_qat.serialization.names import KeyMap
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import WeightFiles


def are_stored_apart(split: nn.Module, files: Sequence[str] | None) -> bool:
    """Whether a float model's files hold one tensor for each layer that the experts of `split` have."""
    fused = [each for experts in find_experts(split).values() for each in experts.fused]
    if not (files and all(file.endswith(".safetensors") for file in files)):
        return False
    stored = {".".join(key.split(".")[-4:]) for key in WeightFiles(files).specs}
    return all(each.is_stock and f"experts.0.{each.layers[0]}.weight" in stored for each in fused)


def are_saved_apart(split: PreTrainedModel, source: Source) -> bool:
    """Whether a model that hf_qat saved holds its experts apart. They may be fused only if all are float."""
    keys, experts = KeyMap(split), {key for keys in fused_parts(split).values() for key in keys}
    if not experts:
        return False
    stored = (key.removesuffix("_packed") for key in WeightFiles(source.weight_files()).specs)
    return any(
        place and not place.is_converted and place.keys[0] in experts for place in map(keys.place, stored)
    )


def fused_weights(model: nn.Module, split: nn.Module, plan: Plan) -> list[nn.Parameter]:
    """The parameters of `model` that are still fused, and all of whose layers in `split` are planned."""
    return [
        weight
        for name, experts in find_experts(split).items()
        for fused in experts.fused
        if (weight := model.get_submodule(name)._parameters.get(fused.name)) is not None
        and all(
            f"{name}.{index}.{layer}" in plan.schemes
            for index in range(len(weight))
            for layer in fused.layers
        )
    ]
