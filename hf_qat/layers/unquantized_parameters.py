"""Unquantized parameters, such as norms and biases, train in fp32 and are used as they will be saved."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.integrations.private_names import strict_fp32_modules, version_counter
from hf_qat.kernels.device import ambient_dtype
from hf_qat.layers.trainable import STATE, TrainableLayer


class _RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(dtype).to(values.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def round_through(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that `dtype` would hold, in their own dtype, with an unrounded gradient."""
    return _RoundThrough.apply(values, dtype) if values.requires_grad else values.to(dtype).to(values.dtype)


@dataclass(frozen=True)
class _RoundDuringForward:
    """Hooks that shadow a module's parameters with rounded attributes for the length of one call."""

    names: tuple[str, ...]
    dtype: torch.dtype
    _exact: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The address and version at which a frozen head was found to need no rounding."""

    def begin(self, module: nn.Module, args: Any) -> None:
        for name in self.names:
            if (parameter := module._parameters[name]) is not None:
                vars(module)[name] = self._rounded(module, name, parameter)

    def end(self, module: nn.Module, args: Any, output: Any) -> None:
        for name in self.names:
            vars(module).pop(name, None)

    def _rounded(self, module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        """A float head is the largest tensor of a small model, so it is not copied without need."""
        if type(module) is not nn.Linear or torch.compiler.is_compiling() or parameter.is_inference():
            return round_through(parameter, self.dtype)
        if parameter.requires_grad:
            self._exact.pop(name, None)
            is_cast_anyway = ambient_dtype(parameter.device) == self.dtype
            return parameter.to(self.dtype) if is_cast_anyway else round_through(parameter, self.dtype)
        if self._exact.get(name) != (state := (parameter.data_ptr(), version_counter(parameter))):
            if not torch.equal(rounded := round_through(parameter, self.dtype), parameter):
                return rounded
            self._exact[name] = state
        return parameter


def _round_looked_up(dtype: torch.dtype, module: nn.Module, args: Any, rows: Tensor) -> Tensor:
    return round_through(rows, dtype)


def use_all_as_saved(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for name, module in model.named_modules():
        use_as_saved(model, name, module, dtype)


def use_as_saved(model: PreTrainedModel, module_name: str, module: nn.Module, dtype: torch.dtype) -> None:
    """Makes the module's forward pass see its own float parameters rounded to `dtype`."""
    stay_fp32 = strict_fp32_modules(model)
    on_grid = STATE if isinstance(module, TrainableLayer) else ()
    names = tuple(
        name
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if name not in on_grid and is_rounded_on_saving(f"{module_name}.{name}", parameter, stay_fp32)
    )
    if not names or dtype == torch.float32:
        return
    if type(module) is nn.Embedding:
        module.register_forward_hook(partial(_round_looked_up, dtype))
    else:
        rounding = _RoundDuringForward(names, dtype)
        module.register_forward_pre_hook(rounding.begin)
        module.register_forward_hook(rounding.end, always_call=True)


def is_rounded_on_saving(name: str, tensor: Tensor, stay_fp32: Iterable[str]) -> bool:
    """Whether a tensor takes the saved dtype. Buffers do not, nor what the architecture keeps in fp32."""
    is_float_parameter = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    return is_float_parameter and not any(part in name for part in stay_fp32)
