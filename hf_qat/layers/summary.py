"""Describes a quantization plan for the log, and works out the size of the model that it gives."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch
from transformers import PreTrainedModel

from hf_qat.grids.integer import IntegerGrid
from hf_qat.layers.base import oriented
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.plan import Plan


def expected_bytes(model: PreTrainedModel, plan: Plan | None, dtype: torch.dtype) -> int:
    """The size of the saved weights of a model that still has its float layers. No plan means float."""
    total, routed = 0, expert_parts(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        module_name = name.removesuffix(".weight")
        if name in model.all_tied_weights_keys:
            continue
        if plan is not None and module_name in plan.schemes:
            rows, width = oriented(model.get_submodule(module_name), parameter).shape
            grid = plan.schemes[module_name].grid
            total += grid.stored_bytes(rows, width)
            # In compressed-tensors' layout, the integer scales of experts have the model's dtype.
            if isinstance(grid, IntegerGrid) and model.get_submodule(module_name) in routed:
                total += rows * grid.specs["scale"].blocks(width) * (dtype.itemsize - 2)
        else:
            total += parameter.numel() * dtype.itemsize
    return total


def describe_plan(plan: Plan) -> list[str]:
    """One line for each scheme, and one for each reason to leave layers in float."""
    quantized = {name: str(scheme) for name, scheme in plan.schemes.items()}
    return [
        *(f"Quantized ({scheme}): {names}" for scheme, names in _names_by_label(quantized).items()),
        *(f"Left in float ({why}): {names}" for why, names in _names_by_label(plan.left_in_float).items()),
        "Left in float (too small to matter): norms and biases",
    ]


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _names_by_label(labels: Mapping[str, str]) -> dict[str, str]:
    names = defaultdict(list)
    for name, label in labels.items():
        names[label].append(name)
    return {label: fold_names(members) for label, members in names.items()}


def fold_names(names: list[str]) -> str:
    """Shortens `layers.0.up`, `layers.1.up` to `layers.*.up (2)`."""
    patterns = [re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in names]
    counts = Counter(patterns)
    shown = (f"{p} ({counts[p]})" if counts[p] > 1 else name for name, p in zip(names, patterns, strict=True))
    return ", ".join(dict.fromkeys(shown))
