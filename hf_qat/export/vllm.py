"""What vLLM asks of a saved model, which it reads without an export. The rules are those of vLLM 0.35."""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grid.scheme import PER_CHANNEL, Scheme
from hf_qat.log import logger

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_EXPERTS = ".experts"
_SPLIT_BY_INPUTS = ("o_proj", "down_proj")
_MARLIN_GROUP_SIZES = (PER_CHANNEL, 32, 64, 128)


def check_vllm(model: PreTrainedModel, schemes: Mapping[str, Scheme]) -> None:
    _require_w8a8(schemes)
    experts = {name: scheme for name, scheme in schemes.items() if _EXPERTS in name}
    _require_alike(experts)
    linear = {name: scheme for name, scheme in schemes.items() if name not in experts}
    for name in linear:
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings():
            raise QATError(
                f"vLLM needs the embeddings and the head in float, {name} too: drop embedding_bits."
            )
        if not isinstance(layer, nn.Linear):
            raise QATError(
                f"vLLM reads saved models whose quantized layers are Linear, and {name} is a "
                f"{type(layer).__name__}: name it in modules_to_not_convert, or use target 'gguf' or 'gptq'."
            )
    _require_fusable(model, linear)
    for scheme in dict.fromkeys(schemes.values()):
        if setting := _nearest_with_kernel(scheme):
            logger.warning(
                "vLLM's Marlin kernel cannot run %s, so serving depends on version and GPU: use %s.",
                scheme,
                setting,
            )
    _note_tensor_parallelism(model, linear)


def _require_w8a8(schemes: Mapping[str, Scheme]) -> None:
    """Any other model with quantized activations is saved in a layout that only we read."""
    if any(scheme.activations for scheme in schemes.values()):
        for name, scheme in schemes.items():
            if not scheme.is_w8a8:
                raise QATError(
                    f"vLLM takes quantized activations only as W8A8, and {name} has {scheme}: use bits=8, "
                    "group_size=-1 and symmetric=True for all layers, or drop activations."
                )


def _require_alike(experts: Mapping[str, Scheme]) -> None:
    first: dict[str, Scheme] = {}
    for name, scheme in experts.items():
        if first.setdefault(block := name.partition(_EXPERTS)[0], scheme) != scheme:
            raise QATError(
                f"vLLM fuses the experts of {block}, and their schemes differ: give them one scheme."
            )


def _require_fusable(model: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    """vLLM would read all the parts of a fused layer by the scheme of the first."""
    for parent, module in model.named_modules():
        for parts in _FUSED:
            names = [f"{parent}.{part}" for part, _ in module.named_children() if part in parts]
            if len({schemes.get(name) for name in names}) > 1:
                raise QATError(
                    f"vLLM fuses {', '.join(parts)}, and their schemes differ in {parent}: treat them "
                    "alike in overrides and modules_to_not_convert."
                )


def _nearest_with_kernel(scheme: Scheme) -> str:
    """The settings to change, if any."""
    changes = []
    if scheme.bits < 4:
        changes.append("bits=4")
    if scheme.bits == 8 and not scheme.symmetric:
        changes.append("symmetric=True")
    if scheme.group_size not in _MARLIN_GROUP_SIZES:
        changes.append("group_size='auto'")
    return " and ".join(changes)


def _note_tensor_parallelism(model: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    """No group may straddle two GPUs."""
    for gpus in (2, 4, 8):
        for name, scheme in schemes.items():
            if name.endswith(_SPLIT_BY_INPUTS) and scheme.group_size != PER_CHANNEL:
                groups = scheme.groups(model.get_submodule(name).get_parameter("weight").shape[1])
                if groups % gpus:
                    logger.info(
                        "vLLM cannot split %s over %d GPUs: if you need that, use a smaller group_size.",
                        name,
                        gpus,
                    )
                    return
