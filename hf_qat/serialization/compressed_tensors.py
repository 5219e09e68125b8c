"""The compressed-tensors config, for the models that stock transformers reads exactly."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.pytorch_utils import Conv1D

from hf_qat.grids.activations import FP4, STATIC
from hf_qat.grids.fp4 import MXFP4Grid, NVFP4Grid
from hf_qat.grids.grid import PER_CHANNEL, Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import FP4_GRIDS, Scheme
from hf_qat.layers.base import CONVOLUTIONS, QuantizedLayer, find_layers
from hf_qat.layers.experts import expert_parts, find_experts, fused_experts
from hf_qat.layers.shards import empty_like
from hf_qat.serialization.arrangement import Arrangement
from hf_qat.serialization.manifest import SERVERS_ONLY, Manifest

_FORMATS: dict[type, str] = {
    IntegerGrid: "pack-quantized",
    NVFP4Grid: "nvfp4-pack-quantized",
    MXFP4Grid: "mxfp4-pack-quantized",
}
_FP4_SCALES = {
    NVFP4Grid.name: {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    MXFP4Grid.name: {"strategy": "group", "scale_dtype": "torch.uint8"},
}
# They all have one scheme. Transformers gives them the group whose pattern has the word "experts".
_ROUTED_EXPERTS = r"re:.*\.experts\.\d+\..*"


def compressed_tensors_obstacle(model: PreTrainedModel) -> str | None:
    """Why stock transformers would misread this model, or None. For vLLM, NVFP4 experts are no obstacle."""
    layers = find_layers(model, QuantizedLayer).values()
    schemes = {layer.scheme for layer in layers}
    grids = {scheme.grid for scheme in schemes}
    if foreign := sorted(str(grid) for grid in grids if type(grid) not in _FORMATS):
        return f"compressed-tensors has no {foreign[0]} grid"
    if len(set(map(type, grids))) > 1:
        return "it mixes an FP4 grid with another"
    if any(isinstance(layer, Conv1D) for layer in layers):
        return "it has Conv1D layers"
    if any(isinstance(layer, CONVOLUTIONS) for layer in layers):
        return "it has quantized convolutions"
    has_int8_inputs = any(scheme.activations not in (None, FP4) for scheme in schemes)
    if has_int8_inputs and not all(scheme.is_w8a8 for scheme in schemes):
        return "it has INT8 activations, and not all of its quantized layers are W8A8"
    tied_to = model.hf_quantizer.manifest.tied_to
    if any(isinstance(model.get_submodule(owner), nn.Linear) for owner in tied_to.values()):
        return "some of its Linear layers share a weight"
    if obstacle := _obstacle_in_experts(model):
        return obstacle
    if _cuts_float_weights(model):
        return "transformers cannot cut its fused weights apart unless it keeps all of them packed"
    # With embeddings, compressed-tensors expands every layer by the first scheme, and in fp16.
    expands_exactly = len(schemes) == 1 and all(_is_symmetric(s.grid) and s.grid.bits <= 4 for s in schemes)
    needed = "one symmetric integer scheme of at most 4 bits for all layers"
    if not expands_exactly and _has_quantized_embedding(model):
        return f"it has quantized embeddings without {needed}"
    if not expands_exactly and _initialises_packed_weights(model):
        return f"transformers can load this architecture only with {needed}"
    return None


def compressed_tensors_config(model: PreTrainedModel, stored: Arrangement) -> dict[str, Any]:
    """The `quantization_config`. It lists names both as in the files, for servers, and as in memory."""
    manifest, architecture = stored.manifest, stored.architecture
    groups, has_tables = manifest.layers_by_scheme(), _has_quantized_embedding(model)
    packing = _FORMATS[type(next(iter(groups)).grid)]
    mixtures = tuple(f"{name}." for name in find_experts(architecture))
    prefixes = _other_prefixes(architecture)

    def spellings(names: Iterable[str]) -> list[str]:
        names = list(names)
        others = (new + name[len(old) :] for name in names for old, new in prefixes if name.startswith(old))
        return list(dict.fromkeys([*map(stored.module_name, names), *names, *others]))

    def targets(names: list[str]) -> list[str]:
        if len(groups) == 1:
            return ["Linear", "Embedding"] if has_tables else ["Linear"]
        dense = [name for name in names if not name.startswith(mixtures)]
        return spellings(dense) + ([_ROUTED_EXPERTS] if len(dense) < len(names) else [])

    ignore = spellings(_float_modules(architecture, manifest, has_tables)) + _unmodelled(stored)
    ignore.append(_outside_the_blocks(spellings(manifest.schemes)))
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized" if manifest.layout == "int-quantized" else packing,
        "quantization_status": SERVERS_ONLY if _has_nvfp4_experts(model) else "compressed",
        "config_groups": {
            f"group_{index}": {"targets": targets(names), **_described(scheme)}
            for index, (scheme, names) in enumerate(groups.items())
        },
        "ignore": list(dict.fromkeys(ignore)),
        **({"dequantize": True} if _is_expanded_on_load(model) else {}),
    }


def _float_modules(model: PreTrainedModel, manifest: Manifest, with_tables: bool) -> Iterator[str]:
    """The float modules that a server may take for linear layers, such as a router that is a bare matrix."""
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        is_matrix = isinstance(module, nn.Linear) or (weight is not None and weight.ndim == 2)
        is_candidate = with_tables or not isinstance(module, nn.Embedding)
        if is_matrix and is_candidate and name not in manifest.schemes:
            yield name


def _unmodelled(stored: Arrangement) -> list[str]:
    """The modules of matrices that the files hold under no name in memory."""
    names = [key.rpartition(".")[0] for key in stored.unmodelled_matrices]
    parents = {name.rpartition(".")[0] for name in map(stored.module_name, stored.manifest.schemes)}
    # Servers look experts, and the fused layers of a block for speculation, up under names of their own.
    found = (re.match(part, name) for name in names for part in (r".*\.experts(?=\.|$)", r".*?\.\d+(?=\.)"))
    wholes = dict.fromkeys(match[0] for match in found if match)
    patterns = [
        rf"re:{re.escape(whole)}\..*"
        for whole in wholes
        if whole.endswith(".experts") or not any(f"{parent}.".startswith(f"{whole}.") for parent in parents)
    ]
    return [name for name in names if name not in parents] + patterns


def _outside_the_blocks(quantized: list[str]) -> str:
    """A pattern for the float layers outside the blocks, and for the new head of any other Auto class."""
    leaves = sorted({name.rpartition(".")[2] for name in quantized if not re.search(r"\.\d+\.", name)})
    unless = rf"(?!(.*\.)?({'|'.join(map(re.escape, leaves))})$)" if leaves else ""
    return rf"re:(?!.*\.\d+\.){unless}\w"


def _other_prefixes(model: PreTrainedModel) -> list[tuple[str, str]]:
    """How names begin in this class, and how in another Auto class that loads the same files."""
    base = f"{model.base_model_prefix}."
    pairs = [(base, "")] if model.base_model is not model else [("", base)]
    text = type(getattr(model.config, "text_config", None))
    for name, part in model.named_modules():
        if isinstance(part, PreTrainedModel) and type(part.config) is text and part.base_model is part:
            pairs += [(f"{name}.", f"{part.base_model_prefix}."), (f"{name}.", "")]
    return pairs


def _obstacle_in_experts(model: PreTrainedModel) -> str | None:
    """Why transformers would misread the experts: it takes one symmetric scheme for all of them."""
    mixtures = find_experts(model).values()
    if fused_experts(model) or not all(fused.is_stock for experts in mixtures for fused in experts.fused):
        return "transformers reads the experts of this architecture only as fused float tensors"
    linears = [module for module in expert_parts(model) if isinstance(module, nn.Linear)]
    schemes = {layer.scheme if isinstance(layer, QuantizedLayer) else None for layer in linears}
    if len(schemes) > 1 or not all(
        s and s.activations in (None, FP4) and _is_centred(s.grid) for s in schemes
    ):
        return "its experts do not all have one symmetric scheme without INT8 activations"
    if _has_nvfp4_experts(model) and "vllm" not in model.hf_quantizer.manifest.settings.get("target", ()):
        return "transformers drops the tensor scale of NVFP4 experts, and target='vllm' is not set"
    return None


def _has_nvfp4_experts(model: nn.Module) -> bool:
    layers = (module for module in expert_parts(model) if isinstance(module, QuantizedLayer))
    return any(isinstance(layer.scheme.grid, NVFP4Grid) for layer in layers)


def _cuts_float_weights(model: PreTrainedModel) -> bool:
    """Whether loading cuts a fused weight into parts that are not packed, which transformers cannot."""
    cuts = [
        each.target_patterns[0]
        for each in get_model_conversion_mapping(model)
        if isinstance(each, WeightConverter)
        and len(each.target_patterns) > 1
        and all(name.endswith(".weight") for name in each.source_patterns)
    ]
    if not cuts:
        return False
    packed = "\n".join(f"{name}.weight" for name in find_layers(model, QuantizedLayer))
    are_packed = all(re.search(f"{target}$", packed, re.MULTILINE) for target in cuts)
    return _is_expanded_on_load(model) or not are_packed


def _is_expanded_on_load(model: PreTrainedModel) -> bool:
    """Whether the config must ask for float weights at once. Left packed, FP4 becomes bf16 in any model."""
    is_fp4 = any(each.grid.name in FP4_GRIDS for each in model.hf_quantizer.manifest.schemes.values())
    return is_fp4 or _has_quantized_embedding(model) or _initialises_packed_weights(model)


def _initialises_packed_weights(model: PreTrainedModel) -> bool:
    """Whether an initialiser, which transformers runs, needs a weight that a packed layer lacks."""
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


def _is_symmetric(grid: Grid) -> bool:
    return isinstance(grid, IntegerGrid) and grid.symmetric


def _is_centred(grid: Grid) -> bool:
    """Whether the grid has no zero point."""
    return "zero_point" not in grid.specs


def _described(scheme: Scheme) -> dict[str, Any]:
    """A scheme in the words of a group of compressed-tensors' config."""
    grid = scheme.grid
    weights = {"num_bits": grid.bits, "type": "int", "symmetric": _is_centred(grid)}
    weights |= {"strategy": "group", "group_size": grid.group_size}
    if grid.name in FP4_GRIDS:
        weights |= {"type": "float", **_FP4_SCALES[grid.name]}
    elif grid.group_size == PER_CHANNEL:
        weights |= {"strategy": "channel", "group_size": None}
    if not scheme.activations:
        return {"weights": weights}
    if scheme.activations == FP4:  # "local" means that only the blocks' scales are dynamic
        dynamic = "local" if scheme.has_input_scale else True
        return {"weights": weights, "input_activations": {**weights, "dynamic": dynamic}}
    is_dynamic = scheme.activations != STATIC
    inputs = {"num_bits": 8, "type": "int", "symmetric": True}
    inputs |= {"strategy": "token" if is_dynamic else "tensor", "dynamic": is_dynamic}
    return {"weights": weights, "input_activations": inputs}
