"""Norms, biases and other float parameters train in fp32 but are used as they will be saved."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat.grid.quantize import round_through
from hf_qat.layers.trainable import STATE, TrainableLayer


@dataclass(frozen=True)
class _RoundDuringForward:
    """An instance attribute shadows the parameter of the same name for the length of one call."""

    names: tuple[str, ...]
    dtype: torch.dtype

    def begin(self, module: nn.Module, args: Any) -> None:
        for name in self.names:
            if (parameter := module._parameters[name]) is not None:
                vars(module)[name] = round_through(parameter, self.dtype)

    def end(self, module: nn.Module, args: Any, output: Any) -> None:
        for name in self.names:
            vars(module).pop(name, None)


def use_all_as_saved(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for name, module in model.named_modules():
        _use_as_saved(module, name, dtype, model._keep_in_fp32_modules_strict or ())


def _use_as_saved(module: nn.Module, module_name: str, dtype: torch.dtype, stay_fp32: Iterable[str]) -> None:
    """Makes the module's forward pass see its own float parameters rounded to `dtype`."""
    on_grid = STATE if isinstance(module, TrainableLayer) else ()
    names = tuple(
        name
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if name not in on_grid and is_rounded_on_saving(f"{module_name}.{name}", parameter, stay_fp32)
    )
    if names and dtype != torch.float32:
        rounding = _RoundDuringForward(names, dtype)
        module.register_forward_pre_hook(rounding.begin)
        module.register_forward_hook(rounding.end, always_call=True)


def is_rounded_on_saving(name: str, tensor: torch.Tensor, stay_fp32: Iterable[str]) -> bool:
    """Buffers are saved as they are, and so is whatever the architecture insists on having in fp32."""
    is_float_parameter = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    return is_float_parameter and not any(part in name for part in stay_fp32)
