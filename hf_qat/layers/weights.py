"""The read-only tensor that a quantized layer shows as its weight, and parameters that never train."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_qat.errors import QATError
from hf_qat.integrations.private_names import mark_as_parameter, tree_map_only

FROZEN_FLOAT = torch.float16
"""The dtype of a frozen base weight that is not calibrated yet."""
EDIT_IN_FLOAT = "change the float model, save it, and load that with your QATConfig."
_WRITING_OPERATORS = {
    "__set__",
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ipow__",
}


class FixedParameter(nn.Parameter):
    """A frozen scale, zero point or base weight. It stays frozen when a script unfreezes every parameter."""

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        pass

    def requires_grad_(self, mode: bool = True) -> "FixedParameter":
        return self


def fix(parameter: Tensor | None) -> None:
    """Turns a parameter into a `FixedParameter`, in place."""
    if type(parameter) is nn.Parameter:  # a sharded one has a class of its own
        parameter.requires_grad_(False).__class__ = FixedParameter


class ComputedWeight(Tensor):
    """A weight worked out from codes, or a view of one. Writing to it would change nothing, so it raises."""

    plain: Tensor
    sources: Sequence[Tensor]
    """The parameters that the weight is computed from. Freezing the weight freezes those."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        is_writing = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs.get("tensor")  # as `nn.init` passes it
        target = first if is_writing else kwargs.get("out")
        if isinstance(target, cls):
            # A write that changes nothing is allowed: Gemma 3n clamps its weights in each forward pass.
            trial = target.plain.detach().clone()
            args, kwargs = tree_map_only(
                cls, lambda each: trial if each is target else each.plain, (args, kwargs)
            )
            with torch.no_grad():
                func(*args, **kwargs)
            if not torch.equal(trial, target.plain):
                raise weight_edit_error()
            return target
        args, kwargs = tree_map_only(cls, lambda each: each.plain, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(first, cls) and isinstance(result, Tensor | tuple):
            return tree_map_only(Tensor, first._guarded_if_view, result)
        return result

    @property
    def requires_grad(self) -> bool:
        return any(each.requires_grad for each in (self.plain, *self.sources))

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, mode: bool = True) -> "ComputedWeight":
        for each in self.sources or [self.plain]:
            each.requires_grad_(mode)
        return self

    @property
    def grad(self) -> Tensor | None:
        """The gradient of the latent weight, if that trains."""
        return (self.sources[0] if self.sources else self.plain).grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        (self.sources[0] if self.sources else self.plain).grad = value

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        raise QATError(
            "A quantized layer computes its weight anew, so a hook on it would never run: hook the layer's "
            "parameters(), or name the layer in modules_to_not_convert."
        )

    def _guarded_if_view(self, tensor: Tensor) -> Tensor:
        is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
        is_view = is_dense and tensor.untyped_storage().data_ptr() == self.plain.untyped_storage().data_ptr()
        return computed(tensor, is_weight=False) if is_view else tensor


def computed(weight: Tensor, sources: Sequence[Tensor] = (), is_weight: bool = True) -> Tensor:
    """Wraps a tensor as a `ComputedWeight`. With `is_weight` it also counts as an `nn.Parameter`."""
    if torch.compiler.is_compiling() or type(weight) is not Tensor or weight.is_meta:
        return weight
    guarded = weight.as_subclass(ComputedWeight)
    guarded.plain, guarded.sources = weight, sources
    mark_as_parameter(guarded, is_weight)
    return guarded


def weight_edit_error() -> QATError:
    return QATError(f"The weight of a quantized layer cannot be resized, replaced or edited: {EDIT_IN_FLOAT}")
