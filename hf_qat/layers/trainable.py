"""Layers that keep a float latent weight and use it on the grid."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from hf_qat.errors import QATError
from hf_qat.grid.quantize import QuantizedWeight, fake_quantize, grouped, learned_scale, quantize
from hf_qat.grid.scales import min_max_grid
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels.device import ambient_dtype
from hf_qat.layers.base import FixedVocabulary, QuantizedLayer, become, find_layers, oriented

GRID_PARAMETERS = ("scale_log_gain", "base_scale", "zero_point")


class TrainableLayer(QuantizedLayer):
    """code = round(latent / base_scale) + zero_point, and weight = scale * (code - zero_point).

    The latent weight is the parameter named `weight`, so state dicts keep their usual keys. The attribute
    `weight` is the quantized value, so a parent that bypasses `forward` still gets what will be saved.
    """

    scale_log_gain: nn.Parameter
    base_scale: nn.Parameter
    zero_point: nn.Parameter | None
    grid_bits: Tensor
    output_like: Tensor
    calibrated: bool
    stand_in: Tensor | None
    """An `[out, in]` weight that the forward pass uses instead, while calibration needs one."""

    @property
    def latent(self) -> nn.Parameter:
        return self._parameters["weight"]  # type: ignore[return-value]

    @property
    def matrix(self) -> Tensor:
        """A detached `[out, in]` view of the latent weight."""
        return oriented(self, self.latent.detach())

    @property
    def scale(self) -> Tensor:
        return learned_scale(self.base_scale, self.scale_log_gain)

    @property
    def weight(self) -> Tensor:
        if self.stand_in is not None:
            return oriented(self, self.stand_in).to(
                ambient_dtype(self.stand_in.device, self.output_like.dtype)
            )
        latent = oriented(self, self.latent)
        weight = fake_quantize(latent, self.scale, self.zero_point, self.scheme, self.base_scale)
        return oriented(self, weight).to(self.output_like.dtype)

    @torch.no_grad()
    def quantized(self) -> QuantizedWeight:
        if not (self.latent.isfinite().all() and self.scale_log_gain.isfinite().all()):
            raise QATError(
                "The weights hold NaN or infinity: go back to a checkpoint and lower the learning rate."
            )
        codes = quantize(self.matrix, self.base_scale, self.zero_point, self.scheme)
        zero = None if self.zero_point is None else self.zero_point.to(torch.int8)
        return QuantizedWeight(codes, self.scale, zero, self.scheme)

    @torch.no_grad()
    def set_grid(self, scale: Tensor, zero: Tensor | None, rows: Tensor | slice = slice(None)) -> None:
        self.base_scale[rows] = scale
        self.scale_log_gain[rows] = 0
        if self.zero_point is not None and zero is not None:
            self.zero_point[rows] = zero

    @torch.no_grad()
    def forget_grid(self) -> None:
        """Leaves a latent weight that stands for the layer by itself, ready for a new grid."""
        gain = self.scale_log_gain.exp().unsqueeze(-1)
        self.matrix.copy_((grouped(self.matrix, gain.shape[-2]) * gain).flatten(-2))
        self.set_grid(self.scale, self.zero_point)
        self.calibrated = False

    def extra_repr(self) -> str:
        return f"{tuple(self.matrix.shape)}, {self.scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TrainableLayer":
        """`.to(dtype)` changes the dtype of the output only: rounding our state would change the codes."""
        state = [self.latent, *(getattr(self, name) for name in GRID_PARAMETERS)]
        exact = {id(tensor) for kept in state if kept is not None for tensor in (kept, kept.grad)}

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            changed = converted.dtype != tensor.dtype
            return tensor.to(converted.device) if changed and id(tensor) in exact else converted

        return super()._apply(convert, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Trainer loads leniently, and would resume from the wrong kind of folder with only a warning."""
        stored = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)} - {"bias"}
        if stored:
            if "grid_bits" not in stored:
                raise QATError(
                    f"The weights given for {prefix[:-1]} are float or packed, not a QAT checkpoint: "
                    "resume from a checkpoint-N folder of a QAT run, or open them with from_pretrained."
                )
            bits = int(state_dict[prefix + "grid_bits"])
            # A tied layer stores its bits alone.
            symmetric = "zero_point" not in stored if "base_scale" in stored else self.scheme.symmetric
            if (bits, symmetric) != (self.scheme.bits, self.scheme.symmetric):
                raise QATError(
                    f"The checkpoint holds {prefix[:-1]} with bits={bits} and symmetric={symmetric}, but "
                    f"the model has {self.scheme}: load it with the QATConfig of the run being resumed."
                )
            self.calibrated = True
        super()._load_from_state_dict(state_dict, prefix, *args)


class TrainableLinear(TrainableLayer, nn.Linear):  # type: ignore[override]
    pass


class TrainableConv1D(TrainableLayer, Conv1D):
    bias: Tensor
    __repr__ = nn.Module.__repr__

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight.T, self.bias)


class TrainableEmbedding(FixedVocabulary, TrainableLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        """Quantizes only the rows that are looked up."""

        def rows(table: Tensor) -> Tensor:
            return F.embedding(input, table, self.padding_idx)

        if self.stand_in is not None:
            return rows(self.stand_in).to(self.output_like.dtype)
        zero = None if self.zero_point is None else rows(self.zero_point)
        base_scale = rows(self.base_scale)
        scale = learned_scale(base_scale, rows(self.scale_log_gain))
        weight = fake_quantize(rows(self.latent), scale, zero, self.scheme, base_scale)
        return weight.to(self.output_like.dtype)


def make_trainable(module: nn.Module, scheme: Scheme, tied_to: TrainableLayer | None) -> TrainableLayer:
    """Turns a loaded fp32 layer into a trainable one that starts as round-to-nearest."""
    layer = become(module, (TrainableLinear, TrainableConv1D, TrainableEmbedding))
    layer.scheme, layer.calibrated, layer.stand_in = scheme, False, None
    if tied_to is None:
        scale, zero = min_max_grid(layer.matrix, scheme)
        layer.scale_log_gain = nn.Parameter(scale.new_zeros(scale.shape))
        layer.base_scale = nn.Parameter(scale.contiguous(), requires_grad=False)
        frozen_zero = None if zero is None else nn.Parameter(zero.contiguous(), requires_grad=False)
        layer.register_parameter("zero_point", frozen_zero)
    else:
        for name, parameter in tied_to._parameters.items():
            if name != "bias":
                layer.register_parameter(name, parameter)
    layer.register_buffer("grid_bits", torch.tensor(scheme.bits, device=layer.latent.device))
    layer.register_buffer("output_like", layer.matrix.new_empty(0), persistent=False)
    return layer


def trainable_layers(model: nn.Module) -> dict[str, TrainableLayer]:
    layers = find_layers(model, TrainableLayer)
    if not layers:
        raise QATError(
            "The model has no trainable quantized layers: load it with "
            "from_pretrained(..., quantization_config=QATConfig())."
        )
    return layers


@contextmanager
def standing_in(weights: Mapping[TrainableLayer, Tensor]) -> Iterator[None]:
    """Inside, the layers use these `[out, in]` weights."""
    before = {layer: layer.stand_in for layer in weights}
    for layer, weight in weights.items():
        layer.stand_in = weight
    try:
        yield
    finally:
        for layer, earlier in before.items():
            layer.stand_in = earlier


def unquantized(layers: Iterable[TrainableLayer]) -> AbstractContextManager[None]:
    """Inside, the layers use their latent weights."""
    return standing_in({layer: layer.matrix for layer in layers})
