"""Trainable layers under FSDP2, and an unsharded view of a sharded model for calibration and saving."""

import re
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.layers.base import as_stock, combined, find_blocks, find_layers
from hf_qat.layers.experts import split_experts
from hf_qat.layers.offloading import offload_to, placeholder
from hf_qat.layers.shards import empty_like, fill_shard, whole
from hf_qat.layers.trainable import TrainableLayer, make_trainable
from hf_qat.layers.unquantized_parameters import use_all_as_saved

_WRAPPERS = re.compile(r"(^|\.)(_checkpoint_wrapped_module|_orig_mod)(?=\.|$)")


def _whole_for_training(shard: Any) -> Tensor:
    """Gathers a parameter outside FSDP's hooks, and averages its gradient over the ranks as FSDP would."""
    from torch.distributed.tensor import Partial  # not every build of torch has it

    tensor = shard.full_tensor(grad_placements=[Partial()] * shard.device_mesh.ndim)
    if tensor.requires_grad:
        count = shard.device_mesh.size()
        tensor.register_hook(lambda gradient: gradient / count)
    return tensor


class _Shardable(TrainableLayer):
    @property
    def weight(self) -> Tensor:
        """The quantized weight. FSDP reads this attribute to find its parameter, so it gets the shard."""
        if not hasattr(self.latent, "full_tensor"):
            return super().weight
        if sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "accelerate.")):
            return self.latent
        state: list[Any] = [None if each is None else _whole_for_training(each) for each in self._tensors()]
        return as_stock(self, self._weight_from(self.output_like.dtype, *state))


def make_shardable(model: nn.Module) -> None:
    """Prepares the trainable layers for FSDP2, which may shard them before or after this call."""
    for layer in find_layers(model, TrainableLayer).values():
        if not isinstance(layer, _Shardable):
            layer.__class__ = combined(type(layer).__name__, _Shardable, *type(layer).__bases__)


class GatheredModel:
    """A plain copy of a sharded model, in `model`, that gathers each block only while it is in use.

    It shares the original's buffers. Gathering is collective, so all ranks must use it alike, unless
    `gathered` already holds the whole state dict.
    """

    def __init__(self, model: PreTrainedModel, gathered: Mapping[str, Tensor] | None = None) -> None:
        for module in model.modules():
            if gathered is None and hasattr(module, "reshard"):
                module.reshard()
        self._device, self._layers = model.device, find_layers(model, TrainableLayer)
        parameters = model.named_parameters(remove_duplicate=False)
        self._source = gathered or {_unwrapped(name): parameter for name, parameter in parameters}
        self.model = _placeholder_copy(model)
        blocks = find_blocks(self.model)
        in_blocks = {id(parameter) for block in blocks.values() for parameter in block.parameters()}
        self._outside_blocks = {
            name: p for name, p in self.model.named_parameters() if id(p) not in in_blocks
        }
        for name, parameter in self._outside_blocks.items():
            parameter.data = self._gather(name)
        for name, block in blocks.items():
            offload_to(block, partial(self._gather_block, name, block))

    def keep(self, name: str, block: nn.Module) -> None:
        """Writes a changed block of the copy back into the shards."""
        for key, parameter in block.named_parameters(name):
            fill_shard(self._source[key], parameter)

    def restore(self, name: str, block: nn.Module) -> bool:
        return False

    def keep_outside_blocks(self) -> None:
        """Writes back the parameters outside the blocks, and which layers are calibrated."""
        for name, parameter in self._outside_blocks.items():
            fill_shard(self._source[name], parameter)
        for name, layer in self._layers.items():
            layer.calibrated = self.model.get_submodule(_unwrapped(name)).calibrated

    def _gather(self, name: str) -> Tensor:
        return whole(self._source[name]).to(self._device).contiguous()

    def _gather_block(self, name: str, block: nn.Module) -> dict[str, Tensor]:
        return {key: self._gather(f"{name}.{key}") for key, _ in block.named_parameters()}


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).lstrip(".")


def _placeholder_copy(model: PreTrainedModel) -> PreTrainedModel:
    plain = empty_like(model)
    split_experts(plain)
    copies = {
        id(p): nn.Parameter(placeholder(p.shape, p.dtype, model.device), p.requires_grad)
        for p in model.parameters()
    }
    for name, module in model.named_modules():
        mirror = plain.get_submodule(_unwrapped(name))
        mirror._parameters.update({leaf: copies.get(id(p)) for leaf, p in module._parameters.items()})
        if isinstance(module, TrainableLayer):
            layer = make_trainable(mirror, module.scheme, mirror._parameters, module.has_frozen_base)
            layer.calibrated = module.calibrated
        mirror._buffers.update(module._buffers)
        if isinstance(module, PreTrainedModel):
            mirror._tied_weights_keys = module._tied_weights_keys
    for name in ("hf_quantizer", "generation_config", "name_or_path", "all_tied_weights_keys"):
        if hasattr(model, name):
            setattr(plain, name, getattr(model, name))
    use_all_as_saved(plain, model.hf_quantizer.saved_dtype)
    return plain.train(model.training)
