"""Works on a model that FSDP2 has sharded through a plain twin, which gathers one block at a time."""

import copy
import re
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.grid.latent import latent_weight
from hf_qat.layers.base import as_stock, combined, find_blocks, find_layers, oriented
from hf_qat.layers.experts import split_experts
from hf_qat.layers.leftovers import use_all_as_saved
from hf_qat.layers.paging import hollow, page_from
from hf_qat.layers.trainable import TrainableLayer, make_trainable

_WRAPPERS = re.compile(r"(^|\.)(_checkpoint_wrapped_module|_orig_mod)(?=\.|$)")


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "reshard") for module in model.modules())


def stock_class(model: nn.Module) -> Any:
    """FSDP puts a class of its own over the model's."""
    return next(kind for kind in type(model).__mro__ if not hasattr(kind, "reshard"))


def whole(tensor: Any) -> Tensor:
    """For a sharded tensor, all ranks must call it."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def _whole(parameter: Any) -> Any:
    return None if parameter is None else whole(parameter)


def sampled_rows(layer: TrainableLayer, weights: int) -> list[Any]:
    """The weight, step, gain and zero of evenly spaced rows. If they are sharded, all ranks must call it."""
    base = oriented(layer, _whole(layer.latent))
    count = min(len(base), max(4, weights // base.shape[1]))
    stride = len(base) // count
    chosen = slice(stride // 2, stride * count, stride)
    others = map(_whole, (layer.base_scale, layer.scale_log_gain, layer.zero_point, layer.lora_b))
    rows: list[Any] = [None if tensor is None else tensor[chosen].clone() for tensor in (base, *others)]
    base, step, log_gain, zero, lora_b = rows
    return [latent_weight(base, step, zero, layer.scheme, _whole(layer.lora_a), lora_b), step, log_gain, zero]


def fill_shard(tensor: Any, value: Tensor) -> None:
    """Gives a tensor this rank's part of `value`."""
    if hasattr(tensor, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor  # not every build of torch has it

        value = distribute_tensor(value.detach(), tensor.device_mesh, tensor.placements, src_data_rank=None)
    with torch.no_grad():
        tensor.copy_(value)


def _whole_for_training(shard: Any) -> Tensor:
    """Outside FSDP's own gathering, nothing else would average the gradient over the ranks' batches."""
    from torch.distributed.tensor import Partial  # not every build of torch has it

    tensor = shard.full_tensor(grad_placements=[Partial()] * shard.device_mesh.ndim)
    if tensor.requires_grad:
        count = shard.device_mesh.size()
        tensor.register_hook(lambda gradient: gradient / count)
    return tensor


class _Shardable(TrainableLayer):
    @property
    def weight(self) -> Tensor:
        """FSDP reads this attribute to find its parameter, and would take the quantized value for it."""
        if not hasattr(self.latent, "full_tensor"):
            return super().weight
        if sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "accelerate.")):
            return self.latent
        state: list[Any] = [None if each is None else _whole_for_training(each) for each in self._state()]
        return as_stock(self, self._weight_from(self.output_like.dtype, *state))


def make_shardable(model: nn.Module) -> None:
    for layer in find_layers(model, TrainableLayer).values():
        if not isinstance(layer, _Shardable):
            layer.__class__ = combined(type(layer).__name__, type(layer), _Shardable)  # type: ignore[arg-type]


class Twin:
    """It shares the model's buffers. Unless `gathered` has the whole state, all ranks must use it alike."""

    def __init__(self, model: PreTrainedModel, gathered: Mapping[str, Tensor] | None = None) -> None:
        for module in model.modules():
            if gathered is None and hasattr(module, "reshard"):
                module.reshard()
        self._device, self._layers = model.device, find_layers(model, TrainableLayer)
        parameters = model.named_parameters(remove_duplicate=False)
        self._source = gathered or {_plain(name): parameter for name, parameter in parameters}
        self.model = _hollow_copy(model)
        blocks = find_blocks(self.model)
        in_blocks = {id(parameter) for block in blocks.values() for parameter in block.parameters()}
        self._loose = {name: p for name, p in self.model.named_parameters() if id(p) not in in_blocks}
        for name, parameter in self._loose.items():
            parameter.data = self._gather(name)
        for name, block in blocks.items():
            page_from(block, partial(self._gather_block, name, block))

    def keep(self, name: str, block: nn.Module) -> None:
        """Carries a block of the twin over to the model."""
        for key, parameter in block.named_parameters(name):
            fill_shard(self._source[key], parameter)

    def restore(self, name: str, block: nn.Module) -> bool:
        return False

    def keep_the_rest(self) -> None:
        for name, parameter in self._loose.items():
            fill_shard(self._source[name], parameter)
        for name, layer in self._layers.items():
            layer.calibrated = self.model.get_submodule(_plain(name)).calibrated

    def _gather(self, name: str) -> Tensor:
        return whole(self._source[name]).to(self._device).contiguous()

    def _gather_block(self, name: str, block: nn.Module) -> dict[str, Tensor]:
        return {key: self._gather(f"{name}.{key}") for key, _ in block.named_parameters()}


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name).lstrip(".")


def empty_like(model: PreTrainedModel) -> PreTrainedModel:
    """The stock architecture, on the meta device."""
    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32  # saving leaves a string there
    with torch.device("meta"):
        return stock_class(model)(config)


def _hollow_copy(model: PreTrainedModel) -> PreTrainedModel:
    twin = empty_like(model)
    split_experts(twin)
    copies = {
        id(p): nn.Parameter(hollow(p.shape, p.dtype, model.device), p.requires_grad)
        for p in model.parameters()
    }
    for name, module in model.named_modules():
        theirs = twin.get_submodule(_plain(name))
        theirs._parameters.update({leaf: copies.get(id(p)) for leaf, p in module._parameters.items()})
        if isinstance(module, TrainableLayer):
            layer = make_trainable(theirs, module.scheme, theirs._parameters, module.has_frozen_base)
            layer.calibrated = module.calibrated
        theirs._buffers.update(module._buffers)
        if isinstance(module, PreTrainedModel):
            theirs._tied_weights_keys = module._tied_weights_keys
    for name in ("hf_quantizer", "generation_config", "name_or_path", "all_tied_weights_keys"):
        if hasattr(model, name):
            setattr(twin, name, getattr(model, name))
    use_all_as_saved(twin, model.hf_quantizer.saved_dtype)
    return twin.train(model.training)
