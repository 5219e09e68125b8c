"""Checks on a model that `from_pretrained` is loading for QAT."""

from typing import Any

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.plan import Plan
from hf_qat.layers.trainable import STATE
from hf_qat.serialization.inventory import Inventory
from hf_qat.serialization.weight_files import require_finite


def refuse_offloading(device_map: dict[str, Any]) -> None:
    devices = {str(device) for device in device_map.values()}
    if "disk" in devices or ("cpu" in devices and len(devices) > 1):
        raise QATError(
            "Quantized layers cannot be offloaded: use a device_map without 'disk' or 'cpu' parts."
        )


def require_finite_parameters(model: PreTrainedModel, inventory: Inventory, source: str) -> None:
    """Checks the values that this process has loaded. The error names the tensor as the source does."""
    names = {key: name for name, place in inventory.places.items() for key in place.keys}
    for key, parameter in model.named_parameters():
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        is_grid = key.rpartition(".")[2] in STATE[1:]  # announced for FSDP, and not filled in yet
        if not (is_grid or values.is_meta or is_placeholder(values)):
            require_finite([(names.get(key, key), values.detach())], source or "the state_dict")


def require_some_loaded(model: PreTrainedModel, inventory: Inventory, plan: Plan) -> None:
    """Transformers fills a class that the files do not fit with random numbers, and only warns."""
    loaded = {key.removesuffix(".weight") for place in inventory.places.values() for key in place.keys}
    unused = [*inventory.carried, *inventory.dropped]
    if unused and loaded.isdisjoint(plan.schemes.keys() - plan.tied_to.keys()):
        raise QATError(
            f"A {type(model).__name__} finds none of its layers among the tensors, such as {unused[0]}: "
            "load the model with the class that its config.json names under architectures."
        )
