"""What vLLM asks of a saved model, which it reads without an export.

`make vllm-check` holds each rule against the model code and weight loaders of vLLM 0.36.
"""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.activations import FP4
from hf_qat.grids.fp4 import MXFP4Grid, NVFP4Grid
from hf_qat.grids.grid import PER_CHANNEL
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import FP4_GRIDS, Scheme
from hf_qat.layers.experts import expert_parts, find_experts
from hf_qat.layers.roles import FUSED, OTHER_MODALITY, float_roles
from hf_qat.log import logger
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Target, Unsupported, input_width
from hf_qat.targets.vllm_architectures import ARCHITECTURES

_SPLIT_BY_INPUTS = ("o_proj", "down_proj")
_MARLIN_GROUP_SIZES = (PER_CHANNEL, 32, 64, 128)
_MARLIN_EXPERT_TILE = 128
_WITHOUT = "drop target 'vllm', and serve it with transformers"
_CARD_SECTION = """
vLLM reads the model as it is:

```sh
vllm serve .{{ " --trust-remote-code" if ancestor.has_own_code }}
```
"""


class VLLM(Target):
    """vLLM, which reads the compressed-tensors layout that `save_pretrained` writes."""

    name = "vllm"
    title = "vLLM"
    grids = (IntegerGrid.name, *FP4_GRIDS)
    card = RuntimeCard(name, _CARD_SECTION)
    serve_command = "vllm serve"
    signed_scales_fault = "vLLM's Marlin kernel reads them as unsigned when it is set to take INT8 inputs"
    needs_float_embeddings = True
    fuses_experts = True

    def bit_widths(self, symmetric: bool) -> tuple[int, ...]:
        return (4, 8) if symmetric else (4,)

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        super().check(model, schemes, source)
        _require_linear(model, schemes)
        _require_one_grid(schemes)
        _require_readable_experts(model, schemes)
        if architecture_of(model) not in ARCHITECTURES:
            raise QATError(
                f"vLLM is not known to load a quantized {type(model).__name__} of the type "
                f"{model.config.model_type!r}: {_WITHOUT}."
            )
        _require_w8a8(schemes)
        _require_fusable(model, schemes)
        for name, scheme in schemes.items():
            if isinstance(scheme.grid, IntegerGrid) and (setting := self._nearest_with_kernel(scheme.grid)):
                raise QATError(f"vLLM's Marlin kernel cannot run {name} as {scheme}: use {setting}.")
        _note_tensor_parallelism(model, schemes)
        if Scheme(MXFP4Grid()) in schemes.values():
            logger.info(
                "On Blackwell GPUs, vLLM rounds MXFP4's inputs too: activations='fp4' trains for that."
            )

    def _nearest_with_kernel(self, grid: IntegerGrid) -> str:
        """The settings to change for Marlin, if any. For other schemes vLLM may fail to compile a kernel."""
        changes = []
        if grid.bits not in self.bit_widths(grid.symmetric):
            changes.append("symmetric=True" if grid.bits == 8 else "bits=4")
        if grid.group_size not in _MARLIN_GROUP_SIZES:
            changes.append("group_size='auto'")
        return " and ".join(changes)


def architecture_of(model: PreTrainedModel) -> str:
    """The key in `ARCHITECTURES`. It has the model type too, on which the names of the tensors depend."""
    return f"{model.config.model_type}:{type(model).__name__}"


def _require_linear(model: PreTrainedModel, schemes: Mapping[str, Scheme]) -> None:
    roles = float_roles(model)
    for name in schemes:
        layer = model.get_submodule(name)
        if roles.get(name) == OTHER_MODALITY:
            raise QATError(
                f"vLLM needs all outside the language model in float, {name} too: narrow the overrides, "
                "as in 'language_model.layers.0.mlp'."
            )
        if isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings():
            raise QATError(
                f"vLLM needs the embeddings and the head in float, {name} too: drop embedding_bits."
            )
        if not isinstance(layer, nn.Linear):
            raise Unsupported(
                f"vLLM reads saved models whose quantized layers are Linear, and {name} is a "
                f"{type(layer).__name__}"
            )


def _require_one_grid(schemes: Mapping[str, Scheme]) -> None:
    """Refuses an FP4 grid beside another, since the saved config names one packing format for all."""
    layers = {scheme.grid.name: name for name, scheme in schemes.items()}
    if len(layers) > 1:
        found = " and ".join(f"{name} has grid={grid!r}" for grid, name in layers.items())
        raise QATError(f"vLLM needs one grid for all layers, and {found}: drop bits and grid from overrides.")


def _require_readable_experts(model: PreTrainedModel, schemes: Mapping[str, Scheme]) -> None:
    """Refuses the experts that compressed-tensors cannot hold, or that vLLM has no fused kernel for."""
    if not all(fused.is_stock for experts in find_experts(model).values() for fused in experts.fused):
        raise QATError(
            f"vLLM cannot read the experts of a {type(model).__name__} as we save them: {_WITHOUT}."
        )
    parts = expert_parts(model)
    layers = {n: m for n, m in model.named_modules() if m in parts and isinstance(m, nn.Linear)}
    if len({schemes.get(name) for name in layers}) > 1 or layers.keys() - schemes.keys():
        raise QATError(
            "vLLM fuses the experts, so all must be quantized by one scheme: treat them alike in overrides, "
            "keep them out of modules_to_not_convert, and use a group_size that divides their widths."
        )
    for name, layer in list(layers.items())[:1]:
        if schemes[name].activations not in (None, FP4):
            raise QATError(f"vLLM cannot read {name} with INT8 activations: drop activations.")
        if isinstance(grid := schemes[name].grid, NVFP4Grid):
            logger.info("Transformers misreads vLLM's NVFP4 experts: open the saved model with load_packed.")
        if not isinstance(grid, IntegerGrid):
            continue
        if not grid.symmetric:
            raise QATError(
                f"vLLM cannot read the zero points of {name}: "
                f"use overrides={{'experts': {{'symmetric': True}}}}."
            )
        if grid.group_size == PER_CHANNEL and layer.in_features % _MARLIN_EXPERT_TILE:
            raise QATError(f"vLLM has no kernel for {name} per channel at this width: use group_size=32.")


def _require_w8a8(schemes: Mapping[str, Scheme]) -> None:
    """Refuses INT8 activations unless all layers are W8A8: only then is the file compressed-tensors."""
    if any(scheme.activations not in (None, FP4) for scheme in schemes.values()):
        for name, scheme in schemes.items():
            if not scheme.is_w8a8:
                raise QATError(
                    f"vLLM takes INT8 activations only as W8A8, and {name} has {scheme}: use bits=8, "
                    "group_size=-1 and symmetric=True for all layers, or drop activations."
                )


def _require_fusable(model: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    """Refuses mixed schemes in a fused layer: vLLM would read all its parts by the scheme of the first."""
    for parent, module in model.named_modules():
        for fused in FUSED:
            parts = [
                name
                for name, child in module.named_children()
                if name in fused and isinstance(child, nn.Linear)
            ]
            if len({schemes.get(f"{parent}.{part}") for part in parts}) > 1:
                raise QATError(
                    f"vLLM fuses {', '.join(parts)}, and their schemes differ in {parent}: treat them "
                    "alike in overrides and modules_to_not_convert."
                )


def _note_tensor_parallelism(model: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    """Logs the fewest GPUs over which a row-parallel layer cannot be split without cutting a group."""
    for gpus in (2, 4, 8):
        for name, scheme in schemes.items():
            is_grouped = isinstance(scheme.grid, IntegerGrid) and scheme.grid.group_size != PER_CHANNEL
            if name.endswith(_SPLIT_BY_INPUTS) and is_grouped:
                groups = scheme.grid.groups(input_width(model, name))
                if groups % gpus:
                    logger.info(
                        "vLLM cannot split %s over %d GPUs: if you need that, use a smaller group_size.",
                        name,
                        gpus,
                    )
                    return
