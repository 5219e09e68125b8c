"""Notices PEFT as it wraps a model of ours, so that there is no step for the user to forget."""

from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from hf_qat.errors import QATError
from hf_qat.formats import adapters as files
from hf_qat.formats.writer import push_to_hub
from hf_qat.layers.adapters import WAY_ROUND, adopt, inner_model, is_from_peft, warn_of_dropout
from hf_qat.layers.base import QuantizedLayer, find_layers
from hf_qat.layers.sharding import is_sharded
from hf_qat.layers.trainable import TrainableLayer


@cache
def watch_for_adapters() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (
        name not in ("base_layer", "original_module", "base_model")
        or child is None
        or not is_from_peft(parent)
    ):
        return
    if name == "base_layer" and isinstance(child, QuantizedLayer):
        adopt(parent, child)
    elif name == "original_module" and find_layers(child, QuantizedLayer):
        raise QATError(
            "modules_to_save and trainable_token_indices cannot cover quantized layers: add those to "
            "modules_to_not_convert, or drop embedding_bits."
        )
    elif name == "base_model" and find_layers(child, TrainableLayer):
        _take_over(parent, child)


def _take_over(wrapper: Any, tuner: Any) -> None:
    model = inner_model(tuner)
    configs = list(vars(tuner).get("peft_config", {}).values())
    if not configs or any(config.peft_type != "LORA" for config in configs):
        raise QATError(f"Of PEFT's methods, only LoRA can be merged into the packed model: {WAY_ROUND}")
    _require_mergeable(model, configs)
    warn_of_dropout(configs)
    wrapper.save_pretrained = partial(files.save_pretrained, wrapper)
    wrapper.load_adapter = partial(files.load_adapter, wrapper)
    wrapper.push_to_hub = partial(push_to_hub, model)


def _require_mergeable(model: Any, configs: list[Any]) -> None:
    if is_sharded(model):
        raise QATError(
            'PEFT cannot adapt a sharded QAT model: use DDP, or the recipe with train_mode="lora".'
        )
    tied_to = model.hf_quantizer.manifest.tied_to
    for name, layer in find_layers(model, TrainableLayer).items():
        if layer.adapter is not None and (own := name.removesuffix(".base_layer")) in {
            *tied_to,
            *tied_to.values(),
        }:
            raise QATError(f"{own} shares its grid with another layer: take it out of target_modules.")
    parameters = [name.replace(".base_layer", "") for name, _ in model.named_parameters()]
    for config in configs:
        if config.layer_replication:
            raise QATError(f"layer_replication changes the architecture that is saved: {WAY_ROUND}")
        for target in config.target_parameters or ():
            if not any(name.endswith(target) for name in parameters):
                raise QATError(
                    f"target_parameters has {target!r}, but under QAT each expert has Linear layers: name "
                    'those in target_modules, or use "all-linear".'
                )
