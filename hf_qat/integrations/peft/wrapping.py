"""Notices PEFT as it wraps a quantized model, so that there is no step for the user to forget.

PEFT has no public hook for its new layers, so we use torch's, which runs whenever a module gains a child.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel, TrainingArguments

from hf_qat.errors import QATError
from hf_qat.integrations.peft import saving
from hf_qat.integrations.peft.lora import (
    MERGE_FIRST,
    PACKED_REFUSAL,
    USE_PLAIN_LORA,
    inner_model,
    is_from_peft,
    quantize_wrapper,
)
from hf_qat.integrations.transformers.saving import push_to_hub
from hf_qat.layers.base import QuantizedLayer, find_layers
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.serialization.folder import read_manifest

_WRAPPED_AS = ("base_layer", "original_module", "model", "base_model")
"""The child's name in a LoRA layer, a `modules_to_save` wrapper, a tuner and a `PeftModel`."""


def watch_for_peft() -> None:
    """Installs the process-wide hook. It ignores every module that is not PEFT's."""
    register_module_module_registration_hook(_on_registration)


def check_adapters(model: nn.Module, args: TrainingArguments) -> None:
    """Refuses the uses of PEFT that a `Trainer` with these arguments cannot train or save."""
    if not any(map(is_from_peft, model.modules())):
        return
    if inner_model(model) is model:
        raise QATError("An injected adapter cannot be saved in checkpoints: use peft.get_peft_model.")
    if args.fsdp:
        raise QATError('PEFT with QAT does not run under FSDP: use DDP, or QATConfig(train_mode="lora").')


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in _WRAPPED_AS or child is None or not is_from_peft(parent):
        return
    if name == "base_layer" and isinstance(child, QuantizedLayer):
        quantize_wrapper(parent, child)
    elif name == "original_module" and find_layers(child, QuantizedLayer):
        raise QATError(
            "modules_to_save and trainable_token_indices cannot cover quantized layers: add those to "
            "modules_to_not_convert, or drop embedding_bits."
        )
    elif name == "model" and isinstance(child, PreTrainedModel):
        is_packed = any(key.endswith(".weight_packed") for key, _ in child.named_parameters())
        if is_packed and _is_saved_by_us(child.name_or_path):
            raise QATError(PACKED_REFUSAL)
    elif name == "base_model":
        configs = list(vars(child).get("peft_config", {}).values())
        if find_layers(child, TrainableLayer):
            _take_over(parent, inner_model(child), configs)
        else:
            _refuse_other_models_adapter(getattr(inner_model(child), "name_or_path", ""), configs)


def _refuse_other_models_adapter(name: str, configs: list[Any]) -> None:
    """Refuses the float model's adapter on a saved model that was loaded as a float one."""
    bases = {str(config.base_model_name_or_path or name) for config in configs}
    others = [base for base in bases if Path(base).resolve() != Path(name).resolve()]
    if others and _is_saved_by_us(name):
        raise QATError(
            f"The adapter was trained on {others[0]}, and calibration has scaled the channels of {name}: "
            f"{MERGE_FIRST} If both are one model, correct the adapter's base_model_name_or_path."
        )


def _is_saved_by_us(name: str) -> bool:
    with suppress(QATError):  # every model that PEFT wraps in this process comes here
        return bool(name) and read_manifest(name, local_files_only=True) is not None
    return False


def _take_over(wrapper: Any, model: PreTrainedModel, configs: list[Any]) -> None:
    """Makes a `PeftModel` save merged models, and load adapters together with their calibrated base."""
    if not configs or any(config.peft_type != "LORA" for config in configs):
        raise QATError(f"Of PEFT's methods, only LoRA can be merged into the packed model: {USE_PLAIN_LORA}")
    _require_mergeable(model, configs)
    wrapper.save_pretrained = partial(saving.save_pretrained, wrapper)
    wrapper.load_adapter = partial(saving.load_adapter, wrapper)
    wrapper.add_adapter = partial(_add_adapter, wrapper)
    wrapper.push_to_hub = partial(push_to_hub, model)


def _add_adapter(wrapper: Any, adapter_name: str, peft_config: Any, *args: Any, **options: Any) -> None:
    type(wrapper).add_adapter(wrapper, adapter_name, peft_config, *args, **options)
    try:
        _require_mergeable(inner_model(wrapper), [peft_config])
    except QATError:
        wrapper.delete_adapter(adapter_name)
        raise


def _require_mergeable(model: Any, configs: list[Any]) -> None:
    if is_sharded(model):
        raise QATError(
            'PEFT cannot adapt a sharded QAT model: use DDP, or the recipe with train_mode="lora".'
        )
    tied_to = model.hf_quantizer.manifest.tied_to
    for name, layer in find_layers(model, TrainableLayer).items():
        own = name.removesuffix(".base_layer")
        if getattr(layer.adapter, "lora_A", None) and own in {*tied_to, *tied_to.values()}:
            raise QATError(f"{own} shares its grid with another layer: take it out of target_modules.")
    parameters = [name.replace(".base_layer", "") for name, _ in model.named_parameters()]
    for config in configs:
        if config.layer_replication:
            raise QATError(f"layer_replication changes the architecture that is saved: {USE_PLAIN_LORA}")
        for target in config.target_parameters or ():
            if not any(name.endswith(target) for name in parameters):
                raise QATError(
                    f"target_parameters has {target!r}, but under QAT each expert has Linear layers: name "
                    f'those in target_modules, or use "all-linear". For a trained adapter, {MERGE_FIRST}'
                )
