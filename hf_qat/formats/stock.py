"""The compressed-tensors config, for the models that stock transformers reads exactly."""

import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_qat.formats.manifest import Manifest
from hf_qat.grid.scheme import DYNAMIC, PER_CHANNEL, Scheme
from hf_qat.layers.base import CONVOLUTIONS, QuantizedLayer, find_layers
from hf_qat.layers.experts import expert_parts, find_experts
from hf_qat.layers.sharding import empty_like


def stock_obstacle(model: PreTrainedModel) -> str | None:
    """Why stock transformers would misread this model, or None."""
    layers = find_layers(model, QuantizedLayer).values()
    if any(isinstance(layer, Conv1D) for layer in layers):
        return "it has Conv1D layers"
    if any(isinstance(layer, CONVOLUTIONS) for layer in layers):
        return "it has quantized convolutions"
    if any(layer.scheme.activations for layer in layers) and not all(
        layer.scheme.is_w8a8 for layer in layers
    ):
        return "it has quantized activations, and not all of its quantized layers are W8A8"
    tied_to = model.hf_quantizer.manifest.tied_to
    if any(isinstance(model.get_submodule(owner), nn.Linear) for owner in tied_to.values()):
        return "some of its Linear layers share a weight"
    if obstacle := _obstacle_in_experts(model):
        return obstacle
    # With embeddings, the stock loader expands every layer by the first scheme, and in fp16.
    schemes = {layer.scheme for layer in layers}
    expands_exactly = len(schemes) == 1 and all(s.symmetric and s.bits <= 4 for s in schemes)
    needed = "one symmetric scheme of at most 4 bits for all layers"
    if not expands_exactly and _has_quantized_embedding(model):
        return f"it has quantized embeddings without {needed}"
    if not expands_exactly and _initialises_packed_weights(model):
        return f"transformers can load this architecture only with {needed}"
    return None


def stock_config(model: PreTrainedModel, manifest: Manifest) -> dict[str, Any]:
    groups = manifest.layers_by_scheme()
    has_tables = _has_quantized_embedding(model)
    expand_on_load = has_tables or _initialises_packed_weights(model)
    mixtures = tuple(f"{name}." for name in find_experts(model))
    # The stock loader gives the experts the first group whose targets mention any, shared ones included.
    groups = dict(sorted(groups.items(), key=lambda group: not any(n.startswith(mixtures) for n in group[1])))
    kinds = (nn.Linear, nn.Embedding) if has_tables else (nn.Linear,)

    def targets(names: list[str]) -> list[str]:
        if len(groups) == 1:
            return [kind.__name__ for kind in kinds]
        # Without its prefix, a name also matches when the base model is loaded on its own.
        bare_names = (name.removeprefix(f"{model.base_model_prefix}.") for name in names)
        return [rf"re:(.*\.)?{re.escape(name)}$" for name in bare_names]

    in_float = [n for n, m in model.named_modules() if isinstance(m, kinds) and n not in manifest.schemes]
    prefix = f"{model.base_model_prefix}."
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized" if manifest.layout == "int-quantized" else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{index}": {
                "targets": targets(names),
                "weights": _weights_entry(scheme),
                **_inputs_entry(scheme),
            }
            for index, (scheme, names) in enumerate(groups.items())
        },
        "ignore": list(dict.fromkeys(in_float + [name.removeprefix(prefix) for name in in_float])),
        **({"dequantize": True} if expand_on_load else {}),
    }


def _obstacle_in_experts(model: nn.Module) -> str | None:
    """The stock loader expands all experts by one scheme, without zero points or activations."""
    mixtures = find_experts(model).values()
    if not all(fused.is_stock for experts in mixtures for fused in experts.fused):
        return "transformers reads the experts of this architecture only as fused float tensors"
    linears = [module for module in expert_parts(model) if isinstance(module, nn.Linear)]
    schemes = {layer.scheme if isinstance(layer, QuantizedLayer) else None for layer in linears}
    if len(schemes) > 1 or any(s is None or s.activations or not s.symmetric for s in schemes):
        return "its experts do not all have one symmetric scheme without activations"
    return None


def _initialises_packed_weights(model: PreTrainedModel) -> bool:
    """The stock loader runs the initialisers, and some reach for a weight that a packed layer lacks."""
    packed = find_layers(model, QuantizedLayer)
    skeleton = empty_like(model)
    for name, module in skeleton.named_modules():
        if name in packed:
            del module.weight
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            skeleton.initialize_weights()
    except AttributeError:
        return True
    return False


def _has_quantized_embedding(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding) for layer in find_layers(model, QuantizedLayer).values())


def _weights_entry(scheme: Scheme) -> dict[str, Any]:
    per_channel = scheme.group_size == PER_CHANNEL
    return {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": scheme.symmetric,
        "strategy": "channel" if per_channel else "group",
        "group_size": None if per_channel else scheme.group_size,
    }


def _inputs_entry(scheme: Scheme) -> dict[str, Any]:
    is_dynamic = scheme.activations == DYNAMIC
    entry = {"strategy": "token" if is_dynamic else "tensor", "dynamic": is_dynamic}
    grid = {"num_bits": 8, "type": "int", "symmetric": True}
    return {"input_activations": {**grid, **entry}} if scheme.activations else {}
