"""`python -m vllm_reader FOLDER...`: each holds a model `saved` and its `twin`, and gets a verdict.json.

The twin is the same model as plain float weights, which vLLM loads too. So the comparison is of parameters
with the same name and layout, and needs no knowledge of the architecture.
"""

import json
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from vllm import ModelRegistry, envs

from vllm_reader.loading import Loaded, is_unset, load
from vllm_reader.weights import float_weights, kernels

# Those of an 8-bit cache. They are optional, and a float model has no parameters for them.
_CACHE_SCALES = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
_INPUT_SCALES = re.compile(r"input_(global_)?scale$")


def verdict(folder: Path) -> dict[str, Any]:
    drafts = [False, True] if (folder / "has_draft").exists() else [False]
    try:
        twins = [load(folder / "twin", as_draft) for as_draft in drafts]
    except Exception as error:
        return {"float_fault": _described(error)}
    try:
        return _compared([load(folder / "saved", as_draft) for as_draft in drafts], twins, folder)
    except Exception as error:
        return {"fault": _described(error)}


def _compared(ours: list[Loaded], twins: list[Loaded], folder: Path) -> dict[str, Any]:
    left_over = _unread(ours) - _unread(twins)  # GPTQ's g_idx says nothing without activation order
    faults = [fault for pair in zip(ours, twins, strict=True) for fault in _differences(*pair)]
    faults += [f"{name} is left over" for name in sorted(left_over) if not name.endswith(".g_idx")]
    faults += _lost_input_scales(folder / "saved", ours[0].model)
    model = ours[0].model
    return {
        "fault": f"{faults[0]} (1 of {len(faults)})" if faults else None,
        "kernels": sorted(kernels(model)),
        "fused": _fused_sets(model),
    }


def _fused_sets(model: torch.nn.Module) -> list[tuple[str, ...]]:
    """The sets of layers that the model reads by one scheme."""
    configs = (getattr(module, "quant_config", None) for module in model.modules())
    sets = (parts for config in filter(None, configs) for parts in config.packed_modules_mapping.values())
    return sorted({tuple(parts) for parts in sets if len(parts) > 1})


def _unread(models: list[Loaded]) -> set[str]:
    return set.intersection(*(each.unread for each in models))


def _differences(ours: Loaded, twin: Loaded) -> list[str]:
    found, expected = float_weights(ours.model), float_weights(twin.model)
    faults = [
        f"{name} is missing"
        for name, parameter in ours.model.named_parameters()
        if is_unset(parameter)
        and not _is_optional(name, ours.model)
        and not (name in expected and is_unset(expected[name]))
    ]
    for name, values in expected.items():
        if name not in found or found[name].shape != values.shape:
            faults.append(f"{name} has no counterpart")
        elif not torch.equal(found[name].bfloat16(), values.bfloat16()):
            faults.append(f"{name} has other values")
    return faults


def _is_optional(name: str, model: torch.nn.Module) -> bool:
    """NVFP4 experts have parameters for input scales even when they run on weights alone."""
    method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
    return bool(
        _CACHE_SCALES.search(name) or (_INPUT_SCALES.search(name) and getattr(method, "use_a16", False))
    )


def _lost_input_scales(folder: Path, model: torch.nn.Module) -> list[str]:
    """A fused layer keeps one static scale, so its parts must have had the same."""
    loaded = {name: each for name, each in model.named_parameters() if _INPUT_SCALES.search(name)}
    kept = {float(each.max()) for each in loaded.values()}
    stored = load_file(folder / "model.safetensors").items()
    return [f"{name} has unlike parts" for name, each in loaded.items() if each.min() != each.max()] + [
        f"{name} is lost" for name, each in stored if _INPUT_SCALES.search(name) and float(each) not in kept
    ]


def _described(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


if __name__ == "__main__":
    if not Path(envs.VLLM_CACHE_ROOT, "modelinfos").exists():
        ModelRegistry.fill_model_info_cache()  # or it would start a process for each architecture
    for each in map(Path, sys.argv[1:]):
        print(f"==> {each.name}", file=sys.stderr, flush=True)
        (each / "verdict.json").write_text(json.dumps(verdict(each)), encoding="utf-8")
