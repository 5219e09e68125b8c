"""Trains PEFT's LoRA inside the quantizer, as `quantize(base + B A)`, so that merging changes no code."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.latent import LARGEST_RANK
from hf_qat.grids.quantize import quantize
from hf_qat.layers.base import PROJECTIONS, QuantizedLayer, as_stock, combined
from hf_qat.layers.channel_scales import channel_scales, restore_scaling
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.layers.weights import FROZEN_FLOAT

MERGE_FIRST = "merge the adapter into the float model with merge_and_unload, save that, and quantize it."
USE_PLAIN_LORA = f'use a plain LoraConfig or QATConfig(train_mode="lora"), or {MERGE_FIRST}'
PACKED_REFUSAL = (
    f"PEFT cannot adapt packed layers: open the model with a QATConfig for a new adapter, or {MERGE_FIRST}"
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")


class QuantizedLoraMixin(nn.Module):
    """A mixin for PEFT's LoRA layer. PEFT keeps the factors, and the quantized base layer applies them."""

    def update_layer(self: Any, adapter_name: str, r: int, *args: Any, config: Any, **kwargs: Any) -> None:
        if not 0 < r <= LARGEST_RANK:
            raise QATError(f"LoRA of rank {r} cannot be merged exactly: use a rank from 1 to {LARGEST_RANK}.")
        if (start := config.init_lora_weights) not in _INITS_THAT_KEEP_THE_BASE:
            raise QATError(
                f"init_lora_weights={start!r} cannot start from a calibrated grid: {USE_PLAIN_LORA}"
            )
        variant = self.resolve_lora_variant(config=config)
        if variant is not None or config.lora_bias:
            name = "lora_bias" if variant is None else type(variant).__name__.removesuffix("LinearVariant")
            raise QATError(f"PEFT's {name} cannot be trained inside the quantizer: {USE_PLAIN_LORA}")
        super().update_layer(adapter_name, r, *args, config=config, **kwargs)  # type: ignore[misc]
        vars(self.base_layer)["adapter"] = self

    def updates(self: Any) -> list[Tensor]:
        """Each applied adapter's `B A`, in the float model's channels and laid out as its weight."""
        return [self.get_delta_weight(name) for name in self.applied_adapters()]

    def applied_adapters(self: Any) -> list[str]:
        """The names of the adapters that change this layer's weight now: merged, or else active."""
        names = [] if self.disable_adapters else self.merged_adapters or self.active_adapters
        return [name for name in names if name in self.lora_A]

    def factors(self: Any, names: list[str] | None = None) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The joined `B` and `A` of these adapters, or the applied ones, in the layer's scaled channels."""
        names = self.applied_adapters() if names is None else names
        # With low_cpu_mem_usage, PEFT reads the layer's weight before the adapter has values.
        if not (names := [n for n in names if n in self.lora_A and not self.lora_A[n].weight.is_meta]):
            return None, None
        lora_a = torch.cat([self.lora_A[name].weight.float() for name in names])
        if len(lora_a) > LARGEST_RANK:
            raise QATError(f"The active adapters' ranks add up to more than {LARGEST_RANK}: activate fewer.")
        lora_b = torch.cat([self.lora_B[name].weight.float() * self.scaling[name] for name in names], 1)
        rows, columns, _ = channel_scales(self.base_layer)
        return lora_b * rows.unsqueeze(-1), lora_a * columns

    def forward(self: Any, x: Tensor, adapter_names: list[str] | None = None) -> Tensor:
        if adapter_names is not None:
            raise QATError("A batch cannot mix adapters inside the quantizer: choose one with set_adapter.")
        outputs = self.base_layer(x)
        for name in [] if self.merged_adapters else self.applied_adapters():
            dropout = self.lora_dropout[name]
            if isinstance(dropout, nn.Dropout) and dropout.training and dropout.p:
                # The weight has applied the update to all of x. This is what dropout changes about that.
                lora_b, lora_a = self.factors([name])
                change = linear(linear((dropout(x) - x).to(lora_a.dtype), lora_a), lora_b)
                outputs = outputs + change.to(outputs.dtype)
        return outputs

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """The update is part of the weight already. The base stays as it is, so unmerging is exact."""
        names = self.active_adapters if adapter_names is None else adapter_names
        if safe_merge and not all(f.isfinite().all() for f in self.factors(names) if f is not None):
            raise QATError(f"The adapter {', '.join(names)} holds NaN or infinity: merge a sound one.")
        self.merged_adapters[:] = dict.fromkeys([*self.merged_adapters, *names])

    def unmerge(self: Any) -> None:
        self.merged_adapters.clear()

    def unload_and_optionally_merge_module(
        self: Any, merge: bool, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> nn.Module:
        layer = self.base_layer
        if merge:
            self.merge(safe_merge, adapter_names)
        if self.merged_adapters:
            self._disable_adapters = False
            set_latent(layer, layer.float_weight())
            vars(layer)["has_merged"] = True
        del vars(layer)["adapter"]
        if self.merged_adapters and layer.has_frozen_base and layer.calibrated:
            layer.narrow_base()
        return layer

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "channel_scales"] = torch.cat(channel_scales(self.base_layer)[:2])

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = state_dict.pop(prefix + "channel_scales", None)
        if prefix + "base_layer.base_scale" in state_dict:  # not for an adapter alone
            restore_scaling(self.base_layer, stored)
        super()._load_from_state_dict(state_dict, prefix, *args)


def quantize_wrapper(wrapper: nn.Module, layer: QuantizedLayer) -> None:
    """Adds `QuantizedLoraMixin` to a new PEFT layer around a quantized layer, or refuses it."""
    kind = type(wrapper)
    if not isinstance(layer, TrainableLayer):
        raise QATError(PACKED_REFUSAL)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        method = f"{kind.__module__.split('.')[2]}.{kind.__name__}"
        raise QATError(f"PEFT's {method} cannot be trained inside the quantizer: {USE_PLAIN_LORA}")
    if not isinstance(layer, PROJECTIONS) or layer._parameters["lora_a"] is not None:
        raise QATError('train_mode="lora" has an update of its own: drop either it or the LoraConfig.')
    wrapper.__class__ = combined("QuantizedLora", QuantizedLoraMixin, kind)  # type: ignore[arg-type]


def is_from_peft(module: nn.Module) -> bool:
    """Whether the module's class, or one of its bases, is PEFT's."""
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def inner_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model itself, or the one inside a `PeftModel`."""
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)


def peft_wrappers(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """PEFT's outermost modules inside a transformers model, by the names of the modules that they wrap."""
    wrappers: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        wrappers |= (
            {prefix + name: child} if is_from_peft(child) else peft_wrappers(child, f"{prefix}{name}.")
        )
    return wrappers


@torch.no_grad()
def set_latent(layer: TrainableLayer, weight: Tensor) -> None:
    """Sets the latent weight from `[out, in]` fp32. A frozen base rounds it to 16 bits, keeping its codes."""
    if layer.has_frozen_base:
        narrow, scales = weight.to(FROZEN_FLOAT), layer.grid.rounding_scales(layer.params)
        other_side = narrow.nextafter(torch.where(weight > narrow, torch.inf, -torch.inf).to(narrow))
        weight = narrow.where(quantize(narrow.float(), scales) == quantize(weight, scales), other_side)
    layer.latent.data = as_stock(layer, weight).contiguous()


@contextmanager
def merged(model: PreTrainedModel) -> Iterator[None]:
    """A context in which PEFT's wrappers are out of the model, and its weights include the adapters."""
    with ExitStack() as undo:
        wrappers = peft_wrappers(model)
        for name, wrapper in wrappers.items():
            undo.callback(model.set_submodule, name, wrapper)
            model.set_submodule(name, merged_module(wrapper))
        if wrappers and _is_untied_by_adapter(model):
            undo.callback(setattr, model.config, "tie_word_embeddings", True)
            model.config.tie_word_embeddings = False
        yield


def _is_untied_by_adapter(model: PreTrainedModel) -> bool:
    """Whether the config ties the head to the embeddings, although an adapter has made them differ."""
    head = model.get_output_embeddings() if getattr(model.config, "tie_word_embeddings", False) else None
    if head is None or isinstance(head, QuantizedLayer):
        return False
    return not torch.equal(head.weight, model.get_input_embeddings().weight)


def merged_module(wrapper: Any) -> nn.Module:
    """A plain module that computes what the PEFT wrapper does. The wrapper is left unchanged."""
    if isinstance(wrapper, QuantizedLoraMixin):
        return wrapper.get_submodule("base_layer")
    wrapper = copy.deepcopy(wrapper)  # around a float layer, which merging overwrites
    options = {"merge": not wrapper.disable_adapters, "safe_merge": False, "adapter_names": None}
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(**options)
    if options["merge"] and not wrapper.merged:
        wrapper.merge()
    return wrapper.get_base_layer()
