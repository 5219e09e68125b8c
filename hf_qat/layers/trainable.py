"""Layers that keep a float latent weight and use it on the grid."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from hf_qat.errors import QATError
from hf_qat.grid.latent import compact, latent_weight
from hf_qat.grid.quantize import QuantizedWeight, learned_scale, quantize
from hf_qat.grid.scales import min_max_grid
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels.device import ambient_dtype
from hf_qat.kernels.fake_quant import can_project, fused_fake_quantize, quantized_linear
from hf_qat.kernels.projection import project, project_widening
from hf_qat.layers import arrival
from hf_qat.layers.base import QuantizedLayer, as_stock, become, find_layers, oriented
from hf_qat.layers.inputs import OBSERVED, QuantizesInputs
from hf_qat.layers.paging import hollow, is_hollow
from hf_qat.layers.weights import ComputedWeight, FixedParameter, computed, fix, weight_edit_error

STATE = ("weight", "scale_log_gain", "base_scale", "zero_point", "lora_b", "lora_a")
"""The parameters that give a layer's weight. All but the last have a row for each output."""
FROZEN_FLOAT = torch.float16
"""The dtype of a frozen base that is not calibrated yet."""


class StandIn(Enum):
    LATENT = "the layer's own weight as it is then, unrounded"


class Adapter(Protocol):
    def factors(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The `[out, rank]` and `[rank, in]` factors of the update that is in force."""


class TrainableLayer(QuantizedLayer, QuantizesInputs):
    """code = round(latent / base_scale) + zero_point, and weight = scale * (code - zero_point).

    The latent weight is the parameter named `weight`, so state dicts keep their usual keys. The attribute
    `weight` is the quantized value, so a parent that bypasses `forward` still gets what will be saved.
    Where that parameter is a frozen base, `lora_b @ lora_a` may be added to it.
    """

    scale_log_gain: nn.Parameter
    base_scale: nn.Parameter
    zero_point: nn.Parameter | None
    adapter: Adapter | None = None
    """Gives the update in the place of the layer's own. It is no submodule: it holds this layer."""
    grid_bits: Tensor
    output_like: Tensor
    calibrated: bool
    has_frozen_base: bool
    stand_in: Tensor | StandIn | None
    """An `[out, in]` weight that the forward pass uses instead, while calibration needs one."""
    held: dict[torch.dtype, Tensor] | None
    """If set, the quantized weight is kept here and reused. Whoever sets it clears it before an update."""
    _is_loading = False

    @property
    def latent(self) -> nn.Parameter:
        return self._parameters["weight"]  # type: ignore[return-value]

    @property
    def matrix(self) -> Tensor:
        """A detached `[out, in]` view of that parameter. A frozen base is in fp32 only inside `editable`."""
        return oriented(self, self.latent.detach())

    @property
    def lora_b(self) -> Tensor | None:
        return self._update()[0]

    @property
    def lora_a(self) -> Tensor | None:
        return self._update()[1]

    @property
    def scale(self) -> Tensor:
        return learned_scale(self.base_scale, self.scale_log_gain)

    @property
    def weight(self) -> Tensor:
        if (substitute := self._substitute) is not None:
            return as_stock(self, substitute).to(self._compute_dtype)
        weight = as_stock(self, self._weight_from(self.output_like.dtype, *self._state()))
        return computed(weight, [each for each in map(self._parameters.get, STATE) if each is not None])

    @torch.no_grad()
    def float_weight(self) -> Tensor:
        """The `[out, in]` fp32 weight that is rounded."""
        return latent_weight(
            self.matrix, self.base_scale, self.zero_point, self.scheme, self.lora_a, self.lora_b
        )

    @torch.no_grad()
    def quantized(self) -> QuantizedWeight:
        return replace(self._quantized_weight(), input_scale=self.input_scale)

    @torch.no_grad()
    def quantized_matrix(self) -> Tensor:
        return self._quantized_weight().dequantize()

    def _quantized_weight(self) -> QuantizedWeight:
        weight = self.float_weight()
        if not all(extreme.isfinite() for t in (weight, self.scale_log_gain) for extreme in t.aminmax()):
            raise QATError(
                "The weights hold NaN or infinity: go back to a checkpoint and lower the learning rate."
            )
        codes = quantize(weight, self.base_scale, self.zero_point, self.scheme)
        zero = None if self.zero_point is None else self.zero_point.to(torch.int8)
        return QuantizedWeight(codes, self.scale, zero, self.scheme)

    @torch.no_grad()
    def set_grid(self, scale: Tensor, zero: Tensor | None, rows: Tensor | slice = slice(None)) -> None:
        self.base_scale[rows] = scale
        self.scale_log_gain[rows] = 0
        if self.zero_point is not None and zero is not None:
            self.zero_point[rows] = zero

    def widen_base(self) -> None:
        """Puts a frozen base in fp32, with its update merged in."""
        self.latent.data = as_stock(self, self.float_weight()).contiguous()
        if self.lora_b is not None:
            self.lora_b.detach().zero_()

    def narrow_base(self) -> None:
        """Undoes `widen_base`. Once the grid is final, one byte a weight is enough."""
        if self.calibrated:
            base = compact(self.matrix, self.base_scale, self.zero_point, self.scheme)
        else:
            base = self.matrix.to(FROZEN_FLOAT)
        self.latent.data = as_stock(self, base).contiguous()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Another weight would be clipped to the grid of this one. FSDP's shards are no other weight."""
        is_another = name == "weight" and param is not self.latent and not hasattr(param, "full_tensor")
        if isinstance(param, ComputedWeight) or (is_another and not self._is_loading):
            raise weight_edit_error()
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":  # as a parametrization does
            raise weight_edit_error()
        super().__delattr__(name)

    def extra_repr(self) -> str:
        return f"{tuple(self.matrix.shape)}, {self.scheme}"

    @property
    def _compute_dtype(self) -> torch.dtype:
        return ambient_dtype(self.output_like.device, self.output_like.dtype)

    @property
    def _substitute(self) -> Tensor | None:
        if not isinstance(self.stand_in, StandIn):
            return self.stand_in
        return self.matrix if self.latent.is_floating_point() else self.float_weight()

    def _state(self) -> list[Any]:
        own = (self._parameters[name] for name in STATE[:-2])
        return [
            *(each.detach() if isinstance(each, FixedParameter) else each for each in own),
            *self._update(),
        ]

    def _update(self) -> tuple[Tensor | None, Tensor | None]:
        if self.adapter is not None:
            return self.adapter.factors()
        return self._parameters["lora_b"], self._parameters["lora_a"]

    def _weight_from(
        self,
        dtype: torch.dtype,
        base: Tensor,
        log_gain: Tensor,
        step: Tensor,
        zero: Tensor | None,
        lora_b: Tensor | None,
        lora_a: Tensor | None,
    ) -> Tensor:
        """`[..., out, in]`, from the state or from some of its rows."""
        if step.dtype != torch.float32:
            raise QATError(
                "FSDP casts the weights before they are quantized, so the saved codes would differ: "
                "keep its parameters in fp32 (no fsdp_mixed_precision), and compute under autocast."
            )
        latent = latent_weight(oriented(self, base), step, zero, self.scheme, lora_a, lora_b)
        known = None if self.held is None else self.held.get(dtype)
        scale = learned_scale(step, log_gain)
        weight = fused_fake_quantize(latent, scale, zero, self.scheme, step, dtype, known)
        if self.held is not None:
            self.held[dtype] = weight.detach()
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TrainableLayer":
        """`.to(dtype)` changes the dtype of the output only: rounding our state would change the codes."""
        arrival.announce()
        state = [*map(self._parameters.get, STATE), *map(self._buffers.get, OBSERVED)]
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
            if "weight" in stored:
                state_dict[prefix + "weight"] = self._accept_base(state_dict[prefix + "weight"], stored)
        self._is_loading = True
        try:
            super()._load_from_state_dict(state_dict, prefix, *args)
        finally:
            del self._is_loading
        self._fix_constants()
        if stored:
            self.calibrated = not self._is_round_to_nearest()

    @torch.no_grad()
    def _is_round_to_nearest(self) -> bool:
        """A state dict does not say whether it is from before calibration, but the grid shows it."""
        is_at_hand = not (
            hasattr(self.latent, "full_tensor") or self.latent.is_meta or is_hollow(self.latent)
        )
        if not (is_at_hand and self.latent.is_floating_point()) or self.scale_log_gain.any():
            return False
        return torch.equal(min_max_grid(self.matrix, self.scheme)[0], self.base_scale)

    def _fix_constants(self) -> None:
        for parameter in self.base_scale, self.zero_point, self.latent if self.has_frozen_base else None:
            fix(parameter)

    def _accept_base(self, base: Tensor, stored: set[str]) -> Tensor:
        is_frozen = base.dtype in (torch.int8, FROZEN_FLOAT)
        if (is_frozen, "lora_a" in stored) != (self.has_frozen_base, self._parameters["lora_a"] is not None):
            raise QATError(
                "The checkpoint has another train_mode: use the QATConfig of the run being resumed."
            )
        if base.dtype != self.latent.dtype and is_frozen:
            self.latent.data = torch.empty_like(self.latent, dtype=base.dtype)
        return base.squeeze(-1) if base.ndim > self.latent.ndim else base


class _TrainableProjection(TrainableLayer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        dtype = self._compute_dtype
        inputs, bias = input.to(dtype), None if self.bias is None else self.bias.to(dtype)
        if not inputs.numel():  # as for a head whose caller makes the logits itself
            return inputs[..., :1].expand(*inputs.shape[:-1], len(self.base_scale))
        if (substitute := self._substitute) is None:
            inputs = self.quantize_inputs(input).to(dtype) if self.scheme.activations else inputs
            state = base, log_gain, step, zero, lora_b, _ = self._state()
            if self.held is None and lora_b is None and can_project(base):
                return quantized_linear(inputs, oriented(self, base), log_gain, zero, self.scheme, step, bias)
            return project(inputs, partial(self._weight_from, dtype), state, bias)
        if self.has_frozen_base and substitute.dtype == FROZEN_FLOAT and not substitute.requires_grad:
            return project_widening(inputs, substitute, bias)
        return F.linear(inputs, substitute.to(dtype), bias)


class TrainableLinear(_TrainableProjection, nn.Linear):  # type: ignore[misc, override]
    pass


class TrainableConv1D(_TrainableProjection, Conv1D):
    __repr__ = nn.Module.__repr__


class TrainableConv1d(TrainableLayer, nn.Conv1d):  # type: ignore[override]
    pass


class TrainableConv2d(TrainableLayer, nn.Conv2d):  # type: ignore[override]
    pass


class TrainableEmbedding(TrainableLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        """Quantizes only the rows that are looked up."""

        def rows(table: Any) -> Any:
            return None if table is None else F.embedding(input.reshape(1, -1), table, self.padding_idx)

        if (substitute := self._substitute) is not None:
            weight = rows(substitute).to(self.output_like.dtype)
        else:
            *tables, lora_a = self._state()
            base, log_gain, step, zero, lora_b = map(rows, tables)
            weight = self._weight_from(self.output_like.dtype, base, log_gain, step, zero, lora_b, lora_a)
        return weight.view(*input.shape, self.embedding_dim)


def make_trainable(
    module: nn.Module, scheme: Scheme, state: Mapping[str, Any], has_frozen_base: bool
) -> TrainableLayer:
    """Turns a stock layer into a trainable one with these STATE parameters."""
    kinds = (TrainableLinear, TrainableConv1D, TrainableConv1d, TrainableConv2d, TrainableEmbedding)
    layer = become(module, kinds)
    layer.scheme, layer.has_frozen_base = scheme, has_frozen_base
    layer.calibrated, layer.stand_in, layer.held = False, None, None
    for name in STATE:
        layer._parameters[name] = state.get(name)
    layer._fix_constants()
    device = layer.latent.device
    layer.register_buffer("grid_bits", torch.tensor(scheme.bits, device=device))
    layer.register_buffer("output_like", torch.empty(0, device=device), persistent=False)
    layer.add_observer(device)
    return layer


def grid_parameters(matrix: Tensor, scheme: Scheme, lora_rank: int) -> dict[str, nn.Parameter]:
    """All of STATE but the weight, for round-to-nearest. A matrix without values gets none either."""
    rows, width = matrix.shape
    if is_hollow(matrix) or matrix.is_meta:
        new = partial(hollow, dtype=torch.float32, device=matrix.device)
        scale, lora_a = new((rows, scheme.groups(width))), new((lora_rank, width))
        zero = None if scheme.symmetric else new(scale.shape)
    else:
        new = partial(torch.zeros, dtype=torch.float32, device=matrix.device)
        scale, zero = min_max_grid(matrix, scheme)
        scale, zero = scale.contiguous(), None if zero is None else zero.contiguous()
        # At this size, an update of Adam moves the weights as far as it would in full training.
        lora_a = torch.randn(lora_rank, width, generator=torch.Generator().manual_seed(0), device="cpu")
        lora_a = (lora_a / lora_rank**0.5).to(scale)
    state = {"scale_log_gain": nn.Parameter(new(scale.shape)), "base_scale": nn.Parameter(scale, False)}
    if zero is not None:
        state["zero_point"] = nn.Parameter(zero, False)
    if lora_rank:
        state |= {"lora_a": nn.Parameter(lora_a), "lora_b": nn.Parameter(new((rows, lora_rank)))}
    return state


def trainable_layers(model: nn.Module) -> dict[str, TrainableLayer]:
    layers = find_layers(model, TrainableLayer)
    if not layers:
        raise QATError(
            "The model has no trainable quantized layers: load it with "
            "from_pretrained(..., quantization_config=QATConfig())."
        )
    return layers
