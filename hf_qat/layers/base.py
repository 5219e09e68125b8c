"""What trainable and packed layers have in common."""

from functools import cache
from typing import TypeVar

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_qat.errors import QATError
from hf_qat.grid.quantize import QuantizedWeight
from hf_qat.grid.scheme import Scheme

STOCK_TYPES = (nn.Linear, nn.Embedding, Conv1D)


class QuantizedLayer(nn.Module):
    """A stock layer whose weight lies on a grid."""

    scheme: Scheme

    def quantized(self) -> QuantizedWeight:
        """The codes and scales that the forward pass uses now, shaped `[out, in]`."""
        raise NotImplementedError


class FixedVocabulary:
    """Makes `resize_token_embeddings` fail loudly: it would resize a temporary and change nothing."""

    @property
    def num_embeddings(self) -> int:
        return self.__dict__["num_embeddings"]

    @num_embeddings.setter
    def num_embeddings(self, value: int) -> None:
        raise QATError("A quantized embedding cannot be resized: resize and save the float model first.")


Layer = TypeVar("Layer", bound=QuantizedLayer)


def oriented(module: nn.Module, weight: Tensor) -> Tensor:
    """Converts between the module's own weight layout and `[out, in]`, in either direction."""
    return weight.T if isinstance(module, Conv1D) else weight


def find_layers(model: nn.Module, kind: type[Layer]) -> dict[str, Layer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def become(module: nn.Module, replacements: tuple[type[Layer], ...]) -> Layer:
    """Changes the module's class in place, so that its hooks, bias and references to it survive."""
    stock = next(kind for kind in STOCK_TYPES if isinstance(module, kind))
    ours = next(kind for kind in replacements if issubclass(kind, stock))
    module.__class__ = ours if type(module) is stock else _beneath(type(module), ours)  # type: ignore[arg-type]
    return module  # type: ignore[return-value]


@cache
def _beneath(custom: type, ours: type) -> type:
    """Gemma's and OPT's embeddings wrap `super().forward`. They keep their code and get ours below it."""
    return type(f"Quantized{custom.__name__}", (custom, ours), {})
