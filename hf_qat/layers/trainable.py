"""Trainable layers: they keep a latent float weight, and fake-quantize it in each forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Final, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_qat.errors import QATError
from hf_qat.grids.grid import PER_TENSOR, Grid, GridParams
from hf_qat.grids.latent import BASES, GAINS, LatentState, compact
from hf_qat.grids.quantize import Scales, quantize
from hf_qat.grids.scheme import QuantizedWeight, Scheme
from hf_qat.kernels.device import ambient_dtype, computing_in
from hf_qat.kernels.fake_quant import can_project, fused_expand, fused_fake_quantize, quantized_linear
from hf_qat.kernels.projection import project, project_widening
from hf_qat.layers.base import CONVOLUTIONS, QuantizedLayer, as_stock, become, find_layers, oriented
from hf_qat.layers.inputs import OBSERVED, QuantizesInputs
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.resuming import ID_LEAF, require_resumable
from hf_qat.layers.weights import (
    FROZEN_FLOAT,
    ComputedWeight,
    FixedParameter,
    computed,
    fix,
    weight_edit_error,
)

STATE = LatentState._fields
"""The parameters that give a layer's weight. A layer has None for those that its grid or mode lacks."""
LATENT: Final = "latent"
"""As a layer's `stand_in`: its own latent weight, unrounded."""
LEARNING: Final = "learning"
"""The same, with its gradient."""
move_hooks: list[Callable[[], None]] = []
"""Called whenever a trainable layer is moved or cast, as a `Trainer` does on taking a model."""


class TrainableLayer(QuantizedLayer, QuantizesInputs):
    """Rounds a latent weight by its grid's frozen parameters, and scales the codes by the learned ones.

    The latent weight is the parameter named `weight`, so state dicts keep their usual keys. The attribute
    `weight` is the quantized value, so a parent that bypasses `forward` still gets what will be saved.
    Where that parameter is a frozen base, `lora_b @ lora_a` may be added to it.
    """

    base_scale: nn.Parameter
    adapter: Any = None
    """PEFT's LoRA layer around this one, whose `factors()` replace `lora_b` and `lora_a`. It is no child."""
    grid_bits: Tensor
    """The grid's `checkpoint_id`."""
    output_like: Tensor
    """An empty buffer that follows `.to()`, and so has the dtype that the layer computes in."""
    calibrated: bool
    has_frozen_base: bool
    """Whether the latent weight is frozen and narrow, as in the train modes "lora" and "scales"."""
    stand_in: Tensor | Literal["latent", "learning"] | None
    """An `[out, in]` weight that the forward pass uses instead, while calibration needs one."""
    held: dict[torch.dtype, Tensor] | None
    """If set, the quantized weight is kept here and reused. Whoever sets it clears it before an update."""
    _is_loading = _has_made_a_graph = False

    @property
    def latent(self) -> nn.Parameter:
        return self._parameters["weight"]  # type: ignore[return-value]

    @property
    def matrix(self) -> Tensor:
        """A detached `[out, in]` view of the latent weight. A frozen base is fp32 only in `editable`."""
        return oriented(self, self.latent.detach())

    @property
    def lora_b(self) -> Tensor | None:
        """The left factor of the low-rank update in force, the layer's own or an adapter's."""
        return self._tensors().lora_b

    @property
    def grid(self) -> Grid:
        return self.scheme.grid

    @property
    def params(self) -> GridParams:
        """The frozen parameters of the grid, from which the codes come."""
        return LatentState.of(self._parameters).frozen

    @property
    def gains(self) -> list[nn.Parameter]:
        """The learned logarithms of factors on `params`. A grid of 8-bit scales has none."""
        return [gain for gain in map(self._parameters.get, GAINS.values()) if gain is not None]

    @property
    def shared_scale(self) -> Tensor | None:
        """The scale of the whole tensor, if the grid has one. `fit` and `round_to_nearest` must keep it."""
        return self.base_scale[0, 0].clone() if self.grid.specs["scale"].block == PER_TENSOR else None

    @property
    def may_have_learned(self) -> bool:
        """Whether a gain has moved since calibration or, on a grid without any, a pass has had gradients."""
        shards = [gain.to_local() if hasattr(gain, "to_local") else gain for gain in self.gains]
        return any(bool(shard.any()) for shard in shards) or self._has_made_a_graph

    @property
    def weight(self) -> Tensor:
        if (substitute := self._substitute) is not None:
            return as_stock(self, substitute).to(self._compute_dtype)
        weight = as_stock(self, self._weight_from(self.output_like.dtype, *self._tensors()))
        return computed(weight, [each for each in map(self._parameters.get, STATE) if each is not None])

    @torch.no_grad()
    def float_weight(self) -> Tensor:
        """The `[out, in]` fp32 weight that is rounded."""
        return self.state().latent(self.grid)

    def state(self) -> LatentState:
        """The layer's tensors, with the weight as `[out, in]` and the low-rank update that is in force."""
        return self._tensors()._replace(weight=self.matrix)

    @torch.no_grad()
    def quantized(self) -> QuantizedWeight:
        return replace(self._quantized_weight(), input_scale=self.input_scale)

    @torch.no_grad()
    def quantized_matrix(self) -> Tensor:
        """The `[out, in]` fp32 values of the codes."""
        return self._quantized_weight().dequantize()

    def _quantized_weight(self) -> QuantizedWeight:
        state = self.state()
        weight = state.latent(self.grid)
        if not all(extreme.isfinite() for t in (weight, *self.gains) for extreme in t.aminmax()):
            raise QATError(
                "The weights hold NaN or infinity: go back to a checkpoint and lower the learning rate."
            )
        codes = quantize(weight, self.grid.rounding_scales(state.frozen))
        return QuantizedWeight(codes, state.learned(self.grid).map(torch.clone), self.scheme)

    @torch.no_grad()
    def set_grid(self, params: GridParams, rows: Tensor | slice = slice(None)) -> None:
        """Gives these rows new frozen parameters, on which nothing has been learned."""
        for name, values in params.by_name().items():
            getattr(self, BASES[name])[rows] = values
        for gain in self.gains:
            gain[rows] = 0

    def widen_base(self) -> None:
        """Puts a frozen base in fp32, with its update merged in."""
        self.latent.data = as_stock(self, self.float_weight()).contiguous()
        if self.lora_b is not None:
            self.lora_b.detach().zero_()

    def narrow_base(self) -> None:
        """Undoes `widen_base`: to fp16, or to one byte a weight once the grid is calibrated."""
        if self.calibrated:
            base = compact(self.matrix, self.grid, self.params)
        else:
            base = self.matrix.to(FROZEN_FLOAT)
        self.latent.data = as_stock(self, base).contiguous()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Refuses a new weight, which the old grid would clip. FSDP may put its shards in place."""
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
        """The weight that `stand_in` names."""
        if not isinstance(self.stand_in, str):
            return self.stand_in
        if self.stand_in == LEARNING:
            return oriented(self, _WithIdleGains.apply(self.latent, *self.gains))
        return self.matrix if self.latent.is_floating_point() else self.float_weight()

    def _tensors(self) -> LatentState:
        """The parameters as the forward pass uses them: frozen ones detached, and any adapter's factors."""
        own: list[Any] = [self._parameters[name] for name in STATE]
        if self.adapter is not None:
            own[-2:] = self.adapter.factors()
        return LatentState(*(each.detach() if isinstance(each, FixedParameter) else each for each in own))

    def _scales(self, state: LatentState) -> tuple[Scales, Scales]:
        """The learned scales, which give the values, and the frozen ones, which give the codes."""
        if state.base_scale.dtype != torch.float32:
            raise QATError(
                "FSDP casts the weights before they are quantized, so the saved codes would differ: "
                "keep its parameters in fp32 (no fsdp_mixed_precision), and compute under autocast."
            )
        return self.grid.scales(state.learned(self.grid)), self.grid.rounding_scales(state.frozen)

    def _weight_from(self, dtype: torch.dtype, base: Tensor, *others: Any) -> Tensor:
        """The `[..., out, in]` quantized weight, from the tensors of STATE or from some of their rows."""
        known = None if self.held is None else self.held.get(dtype)
        weight = self._fake_quantized(LatentState(oriented(self, base), *others), dtype, known)
        if self.held is not None:
            self.held[dtype] = weight.detach()
        return weight

    def _fake_quantized(self, state: LatentState, dtype: torch.dtype, known: Tensor | None = None) -> Tensor:
        learned, frozen = self._scales(state)
        if state.weight.dtype != torch.int8:
            latent = state.latent(self.grid)
        elif state.lora_b is None:
            latent = state.weight
        else:
            latent = state._replace(weight=fused_expand(state.weight, frozen)).latent(self.grid)
        return fused_fake_quantize(latent, learned, frozen, dtype, known)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TrainableLayer":
        """`.to(dtype)` changes the dtype of the output only: rounding our state would change the codes."""
        for hook in move_hooks:
            hook()
        state = [*map(self._parameters.get, STATE), *map(self._buffers.get, OBSERVED)]
        exact = {id(tensor) for kept in state if kept is not None for tensor in (kept, kept.grad)}

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            changed = converted.dtype != tensor.dtype
            return tensor.to(converted.device) if changed and id(tensor) in exact else converted

        return super()._apply(convert, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = {key.removeprefix(prefix): state_dict[key] for key in state_dict if key.startswith(prefix)}
        stored.pop("bias", None)
        if stored:
            has_update = self._parameters["lora_a"] is not None
            require_resumable(prefix[:-1], stored, self.scheme, self.has_frozen_base, has_update)
            state_dict[prefix + ID_LEAF] = torch.full_like(stored[ID_LEAF], self.grid.checkpoint_id)
        if (base := stored.get("weight")) is not None:
            if self.has_frozen_base and base.dtype != self.latent.dtype:  # fp16 or, once calibrated, int8
                self.latent.data = torch.empty_like(self.latent, dtype=base.dtype)
            state_dict[prefix + "weight"] = base.squeeze(-1) if base.ndim > self.latent.ndim else base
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
        """Whether the scales are still those of round-to-nearest, which a state dict does not record."""
        is_at_hand = not (
            hasattr(self.latent, "full_tensor") or self.latent.is_meta or is_placeholder(self.latent)
        )
        if not (is_at_hand and self.latent.is_floating_point()) or any(gain.any() for gain in self.gains):
            return False
        spanning = self.grid.round_to_nearest(self.matrix, self.shared_scale)
        return torch.equal(self.grid.scales(spanning).step, self.grid.scales(self.params).step)

    def _fix_constants(self) -> None:
        for parameter in *self.params, self.latent if self.has_frozen_base else None:
            fix(parameter)


class _WithIdleGains(torch.autograd.Function):
    """The weight itself. The gains get a gradient of zero, since data parallelism waits for every one."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, *gains: Tensor) -> Tensor:
        ctx.shapes = [gain.shape for gain in gains]
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *map(grad.new_zeros, ctx.shapes)


class _TrainableProjection(TrainableLayer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        dtype = self._compute_dtype
        inputs, bias = input.to(dtype), None if self.bias is None else self.bias.to(dtype)
        if not inputs.numel():  # as for a head whose caller makes the logits itself
            return inputs[..., :1].expand(*inputs.shape[:-1], len(self.base_scale))
        if (substitute := self._substitute) is None:
            inputs = self.quantize_inputs(input).to(dtype) if self.scheme.activations else inputs
            state = self._tensors()
            if state.scale_log_gain is None and torch.is_grad_enabled():
                self._has_made_a_graph = True
            if self.held is None and state.lora_b is None and can_project(state.weight):
                return quantized_linear(inputs, oriented(self, state.weight), *self._scales(state), bias)
            return project(inputs, partial(self._weight_from, dtype), state, bias)
        if self.has_frozen_base and substitute.dtype == FROZEN_FLOAT and not substitute.requires_grad:
            return project_widening(inputs, substitute, bias)
        return F.linear(inputs, substitute.to(dtype), bias)


class _TrainableEmbedding(TrainableLayer):
    padding_idx: int | None

    def forward(self, input: Tensor) -> Tensor:
        """Quantizes only the rows that are looked up."""

        def rows(table: Any) -> Any:
            return None if table is None else F.embedding(input.reshape(1, -1), table, self.padding_idx)

        if (substitute := self._substitute) is not None:
            weight = rows(substitute).to(self.output_like.dtype)
        else:
            base, *tables, lora_a = self._tensors()
            weight = self._weight_from(self.output_like.dtype, rows(base), *map(rows, tables), lora_a)
        return weight.view(*input.shape, weight.shape[-1])


def joined_weight(layers: Sequence[TrainableLayer], dtype: torch.dtype) -> Tensor:
    """The rows that linear layers of one shape and grid multiply by. All or none must have a `stand_in`."""
    first = layers[0]
    with computing_in(torch.float32, first.latent.device):  # autocast's `cat` refuses a frozen base
        if first.stand_in is not None:
            substitutes: list[Any] = [layer._substitute for layer in layers]
            return torch.cat(substitutes).to(dtype)
        state = LatentState.joined([layer._tensors() for layer in layers])
    if state.scale_log_gain is None and torch.is_grad_enabled():
        first._has_made_a_graph = True
    return first._fake_quantized(state, dtype)


def make_trainable(
    module: nn.Module, scheme: Scheme, state: Mapping[str, Any], has_frozen_base: bool
) -> TrainableLayer:
    """Turns a float layer into a trainable one with these STATE parameters."""
    kind = _TrainableEmbedding if isinstance(module, nn.Embedding) else _TrainableProjection
    layer = become(module, TrainableLayer if isinstance(module, CONVOLUTIONS) else kind, "Trainable")
    layer.scheme, layer.has_frozen_base = scheme, has_frozen_base
    layer.calibrated, layer.stand_in, layer.held = False, None, None
    for name in STATE:
        layer._parameters[name] = state.get(name)
    layer._fix_constants()
    device = layer.latent.device
    layer.register_buffer(ID_LEAF, torch.tensor(scheme.grid.checkpoint_id, device=device))
    layer.register_buffer("output_like", torch.empty(0, device=device), persistent=False)
    layer.add_observer(device)
    return layer


def trainable_layers(model: nn.Module) -> dict[str, TrainableLayer]:
    """The model's trainable layers by name. It refuses a model that has none."""
    layers = find_layers(model, TrainableLayer)
    if not layers:
        raise QATError(
            "The model has no trainable quantized layers: load it with "
            "from_pretrained(..., quantization_config=QATConfig())."
        )
    return layers
