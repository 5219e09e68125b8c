"""What a model's layers do: which stay in float because of it, and which a runtime fuses."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.base import STOCK_TYPES, find_blocks

NAMED = "named in modules_to_not_convert"
UNSUPPORTED = "not a kind of layer that can be quantized"
TASK_HEAD = "task head"
ROUTER = "router of experts"
OTHER_MODALITY = "outside the language model, and overrides gives it no bits"
FUSED = (
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
"""Layers of one parent that vLLM makes one matrix, with one scheme and one scale for the tensor."""

_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)($|\.)")
_LARGEST_BARE_SHARE = 1 / 3


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern covers whole, consecutive parts of the name: `mlp` but not `ml`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def fused_sets(schemes: Mapping[str, Scheme]) -> list[list[str]]:
    """Groups the layers' names by the matrix that vLLM fuses them into. Most are alone in their group."""
    sets = defaultdict(list)
    for name, scheme in schemes.items():
        parent, _, leaf = name.rpartition(".")
        sets[parent, next((fused for fused in FUSED if leaf in fused), leaf), scheme].append(name)
    return list(sets.values())


def float_roles(model: PreTrainedModel) -> dict[str, str]:
    """The reason for leaving a module in float, by name, for task heads, routers and other modalities."""
    body, language = set(model.base_model.modules()), _language_part(model)
    head = model.get_output_embeddings()
    roles = {}
    for name, module in model.named_modules():
        if module is head:
            continue
        if language and module not in language:
            roles[name] = OTHER_MODALITY if module in body else TASK_HEAD
        elif isinstance(module, nn.Embedding):
            continue
        elif (module not in body and module not in language) or matches(name, "pooler"):
            roles[name] = TASK_HEAD  # a pooler is often freshly initialised with it
        elif _ROUTER.search(name):
            roles[name] = ROUTER
    return roles


def bare_matrices(model: PreTrainedModel, skipped: Sequence[str]) -> dict[str, str]:
    """The matrices outside any layer that can be quantized, with reasons. It refuses blocks full of them."""
    layers = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, STOCK_TYPES)}
    sizes = {name: each.numel() for name, each in model.named_parameters() if each.ndim > 1}
    roles, reasons = float_roles(model), {}
    for name in (name for name in sizes if name not in layers):
        role = roles.get(name.rpartition(".")[0])
        is_named = any(matches(name, pattern) for pattern in skipped)
        reasons[name] = NAMED if is_named else role if role in (ROUTER, OTHER_MODALITY) else UNSUPPORTED
    blocks = tuple(f"{name}." for name in find_blocks(model))
    sizes = {name: size for name, size in sizes.items() if name.startswith(blocks)}
    bare = {name: size for name, size in sizes.items() if reasons.get(name) == UNSUPPORTED}
    if sum(bare.values()) > _LARGEST_BARE_SHARE * sum(sizes.values()):
        largest = max(bare, key=bare.__getitem__)
        parts = dict.fromkeys(
            re.sub(r".*?\.\d+\.", "", name.rpartition(".")[0] + ".", count=1) for name in bare
        )
        patterns = [part.rstrip(".") for part in parts if part]
        raise QATError(
            f"{sum(bare.values()) / sum(sizes.values()):.0%} of the blocks' weights, such as {largest}, "
            f"cannot be quantized: to leave them in float, set modules_to_not_convert={patterns}."
        )
    return reasons


def _language_part(model: PreTrainedModel) -> set[nn.Module]:
    """The modules of the language model inside one that also sees or hears; nothing for any other."""
    text_config = getattr(model.config, "text_config", None)
    parts = [
        part
        for name, part in model.named_modules()
        if isinstance(part, PreTrainedModel)
        and type(part.config) is type(text_config)
        and (model.can_generate() or matches(name, "language_model"))
    ]
    return {module for part in parts for module in part.modules()}
