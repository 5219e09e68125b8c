"""The base class of trainable and packed layers, and how such layers are made and found in a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_qat.grids.scheme import QuantizedWeight, Scheme
from hf_qat.integrations.private_names import change_class

PROJECTIONS = (nn.Linear, Conv1D)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
STOCK_TYPES = (*PROJECTIONS, *CONVOLUTIONS, nn.Embedding)
"""The kinds of float layer that can be quantized."""


class StopForward(Exception):
    """Ends a forward pass early. A hook raises it once it has seen all that it needs."""


class QuantizedLayer(nn.Module):
    """A torch or transformers layer whose weight lies on a grid."""

    scheme: Scheme
    __repr__ = nn.Module.__repr__  # `Conv1D` has one that leaves out `extra_repr`

    def quantized(self) -> QuantizedWeight:
        """The codes and scales that the forward pass uses now, shaped `[out, in]`."""
        raise NotImplementedError


Layer = TypeVar("Layer", bound=QuantizedLayer)


def oriented(module: nn.Module, weight: Tensor) -> Tensor:
    """An `[out, in]` view of a weight that is laid out as the module's own."""
    if isinstance(module, CONVOLUTIONS):
        return weight.flatten(1)
    return weight.T if isinstance(module, Conv1D) else weight


def as_stock(module: nn.Module, matrix: Tensor) -> Tensor:
    """An `[out, in]` matrix in the layout of the module's own weight: the inverse of `oriented`."""
    if isinstance(module, CONVOLUTIONS):
        return matrix.unflatten(1, (-1, *module.kernel_size))
    return oriented(module, matrix)


def find_layers(model: nn.Module, kind: type[Layer]) -> dict[str, Layer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def block_lists(module: nn.Module, prefix: str = "") -> Iterator[dict[str, nn.Module]]:
    """The outermost lists of modules that hold layers of a kind that we quantize, by name."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from block_lists(child, f"{prefix}{name}.")
        elif any(isinstance(part, STOCK_TYPES) for part in child.modules()):
            yield {f"{prefix}{name}.{index}": block for index, block in enumerate(child)}


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The model's transformer blocks by name, from all of its stacks."""
    return {name: block for blocks in block_lists(model) for name, block in blocks.items()}


@contextmanager
def overriding(name: str, values: Mapping[Any, Any]) -> Iterator[None]:
    """A context in which each layer's attribute `name` has the value that the mapping gives the layer."""
    before = {layer: getattr(layer, name) for layer in values}
    for layer, value in values.items():
        vars(layer)[name] = value  # `setattr` would register a module as a child
    try:
        yield
    finally:
        for layer, value in before.items():
            vars(layer)[name] = value


def become(module: nn.Module, kind: type[Layer], prefix: str) -> Layer:
    """Mixes `kind` into the module's class in place, so that its hooks, bias and references to it survive.

    With the `prefix` "Packed", a `Linear` becomes a `PackedLinear`.
    """
    own, stock = type(module), next(each for each in STOCK_TYPES if isinstance(module, each))
    # Gemma's and OPT's embeddings wrap `super().forward`. They keep their code and get ours below it.
    bases = (kind, stock) if own is stock else (own, kind, stock)
    change_class(module, combined(prefix + own.__name__, *bases))
    return module  # type: ignore[return-value]


@cache
def combined(name: str, *bases: type) -> type:
    """A class of modules with these bases. Unlike others that are made at run time, it can be pickled."""

    def reduce(module: nn.Module, protocol: int) -> Any:
        if type(module) is not kind:
            return object.__reduce_ex__(module, protocol)
        return _blank, (name, *bases), module.__getstate__()

    kind = type(name, bases, {"__reduce_ex__": reduce})
    return kind


def _blank(name: str, *bases: type) -> object:
    return object.__new__(combined(name, *bases))
