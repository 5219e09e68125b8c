"""Turns the fused tensors of a mixture of experts into one Linear for each projection of each expert.

Planning, calibration, LoRA, offloading and packing then treat those like any other layer.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from hf_qat.integrations.private_names import apply_post_expert_norm, change_class, expert_gate
from hf_qat.layers.base import combined
from hf_qat.layers.grouped import can_group, grouped_product, grouping_pays
from hf_qat.layers.offloading import is_placeholder, placeholder

_PER_EXPERT = re.compile(r"experts\.\*\.(\w+)\.weight\$?$")
_PLAIN_MERGES = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclass(frozen=True)
class Fused:
    """One fused `[experts, ...]` parameter, and the layers of an expert that take its place."""

    name: str
    layers: tuple[str, ...]
    is_stock: bool
    """Whether stock transformers builds the parameter from tensors with those layers' names."""


class SplitExperts(nn.Module):
    """A mixin that runs an experts module on its children `0`, `1`, ..., with the architecture's gating."""

    fused: tuple[Fused, Fused]
    """The gate and up projections (stage 0), then the down projection (stage 1)."""
    experts: tuple[nn.Module, ...]
    calibration_tokens: list[int] | None = None
    """How many tokens of the calibration data each expert got."""

    def layers(self, index: int, stage: int) -> list[Any]:
        return [getattr(self.experts[index], name) for name in self.fused[stage].layers]

    def activations(self, index: int, hidden_states: Tensor) -> Tensor:
        """The input of an expert's down projection, for these hidden states."""
        return self._gated([layer(hidden_states) for layer in self.layers(index, 0)])

    def _gated(self, parts: list[Tensor]) -> Tensor:
        own: Any = self
        if own.has_gate and (gate := expert_gate(own)) is not None:
            return gate(_join(self, parts, -1))
        return own.act_fn(parts[0]) * parts[1] if own.has_gate else own.act_fn(parts[0])

    def routing(self, *args: Tensor, **kwargs: Tensor) -> tuple[Tensor, ...]:
        """The hidden states, chosen experts and routing weights. Expert `len(self.experts)` means none."""
        hidden, *choices = *args, *kwargs.values()
        if choices:
            return hidden, *choices
        # Llama 4 gives every expert a copy of all tokens, with zeros for those that have not chosen it.
        count = len(self.experts)
        owners = torch.arange(count, device=hidden.device).repeat_interleave(len(hidden) // count)
        return hidden, owners.where(hidden.any(-1), count).unsqueeze(-1), hidden.new_ones(len(hidden), 1)

    @torch.compiler.disable  # the sizes depend on the data, so every batch would be compiled anew
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden_states, top_k_index, top_k_weights = self.routing(*args, **kwargs)
        chosen, order = top_k_index.flatten().clamp_max(len(self.experts)).sort(stable=True)
        tokens = order // top_k_index.shape[-1]
        # Most of Llama 4's tokens are unrouted, and only the loop leaves those out.
        pays = len(args) + len(kwargs) > 1 and grouping_pays(hidden_states)
        if pays and can_group(projections := self._projections(), hidden_states):
            outputs = self._all_at_once(projections, hidden_states[tokens], chosen)
        else:
            outputs = self._one_by_one(hidden_states, tokens, chosen)
        outputs = outputs[order.argsort()].unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)
        return outputs.sum(1).to(hidden_states.dtype)

    def _projections(self) -> list[list[Any]]:
        names = [name for fused in self.fused for name in fused.layers]
        return [[getattr(expert, name) for expert in self.experts] for name in names]

    def _all_at_once(self, projections: list[list[Any]], inputs: Tensor, chosen: Tensor) -> Tensor:
        """The last expert takes the unrouted tokens too, since counting them would wait for the device."""
        *gate_and_up, down = projections
        experts = chosen.clamp_max(len(self.experts) - 1)
        activations = self._gated([grouped_product(layers, inputs, experts) for layers in gate_and_up])
        outputs = self._normed(grouped_product(down, activations, experts), experts)
        return outputs.where((chosen == experts).unsqueeze(-1), 0)

    def _one_by_one(self, hidden_states: Tensor, tokens: Tensor, chosen: Tensor) -> Tensor:
        *counts, unrouted = chosen.bincount(minlength=len(self.experts) + 1).tolist()
        routed = hidden_states[tokens[: len(tokens) - unrouted]].split(counts)
        parts = [
            self.layers(index, 1)[0](self.activations(index, part))
            for index, part in enumerate(routed)
            if len(part)
        ]
        outputs = torch.cat(parts) if parts else hidden_states[:0]
        outputs = self._normed(outputs, chosen[: len(outputs)])
        outputs = nn.functional.pad(outputs, (0, 0, 0, unrouted)) if unrouted else outputs
        if torch.is_grad_enabled():  # DDP and FSDP wait for a gradient of every parameter, if only of zeros
            idle = [expert for expert, count in zip(self.experts, counts, strict=True) if not count]
            empty = [p[:0].flatten() for expert in idle for p in expert.parameters() if p.requires_grad]
            outputs = outputs + torch.cat(empty).sum().to(outputs.dtype) if empty else outputs
        return outputs

    def _normed(self, outputs: Tensor, experts: Tensor) -> Tensor:
        has_norm = getattr(self, "has_post_expert_norm", False)
        return apply_post_expert_norm(self, outputs, experts) if has_norm else outputs


def find_experts(model: nn.Module) -> dict[str, SplitExperts]:
    return {name: module for name, module in model.named_modules() if isinstance(module, SplitExperts)}


def expert_parts(model: nn.Module) -> set[nn.Module]:
    """Every module inside one of the routed experts."""
    return {part for each in find_experts(model).values() for one in each.experts for part in one.modules()}


def fused_parts(model: nn.Module) -> dict[str, list[str]]:
    """For each fused parameter's name, the state-dict keys of the layers that it was split into."""
    return {
        f"{name}.{whole}".lstrip("."): [
            f"{name}.{index}.{layer}.{leaf}".lstrip(".")
            for index in range(len(module.experts))
            for layer in fused.layers
        ]
        for name, module in find_experts(model).items()
        for fused in module.fused
        for leaf, whole in _leaves(module, fused).items()
    }


def merges_experts(conversion: Any) -> bool:
    """Whether one of transformers' weight conversions stacks the tensors of single experts."""
    return isinstance(conversion, WeightConverter) and any(
        "experts" in source and "*" in source for source in conversion.source_patterns
    )


def fused_experts(model: nn.Module) -> list[Any]:
    """The experts modules that can be split: those of `use_experts_implementation`, and Llama 4's kind."""
    return [
        module
        for module in model.modules()
        if module._parameters.get("down_proj") is not None
        and ("is_transposed" in vars(module) or _takes_every_token(module))
    ]


def split_experts(model: nn.Module) -> None:
    """Gives each expert its own layers, in place, also on the meta device. The outputs stay the same."""
    modules = fused_experts(model)
    on_disk = dict(_names_on_disk(model)) if modules else {}
    for module in modules:
        if "is_transposed" not in vars(module):
            vars(module).update(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)
        usual = {"gate_up_proj": ("gate_proj", "up_proj")} if module.has_gate else {"up_proj": ("up_proj",)}
        is_plain = module.is_concatenated and not (module.is_transposed or module.has_bias)
        module.fused = tuple(
            Fused(name, on_disk.get(name, layers), is_plain and name in on_disk)
            for name, layers in {**usual, "down_proj": ("down_proj",)}.items()
        )
        module.experts = tuple(nn.Module() for _ in range(len(module.down_proj)))
        for fused in module.fused:
            _split(module, fused)
        for index, expert in enumerate(module.experts):
            module.add_module(str(index), expert.train(module.training))
        change_class(module, combined(f"Split{module.__class__.__name__}", SplitExperts, module.__class__))


def fuse_experts(model: nn.Module) -> None:
    """Undoes `split_experts`, for experts that are float layers."""
    module: Any
    for module in find_experts(model).values():
        for name in fused_parts(module):
            setattr(module, name, nn.Parameter(fused_tensor(module, name, module.state_dict())))
        for index in range(len(module.experts)):
            delattr(module, str(index))
        del module.fused, module.experts
        change_class(module, type(module).__bases__[-1])


def fused_tensor(model: nn.Module, key: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """One of the `fused_parts`, put together from the float `tensors` that have taken its place."""
    name, _, whole = key.rpartition(".")
    module: Any = model.get_submodule(name)
    parts = [tensors[f"{name}.{part}".lstrip(".")] for part in fused_parts(module)[whole]]
    count = len(parts) // len(module.experts)
    values = torch.stack([_join(module, parts[at : at + count], 0) for at in range(0, len(parts), count)])
    return (values.mT if values.ndim == 3 and module.is_transposed else values).contiguous()


def _takes_every_token(module: Any) -> bool:
    """Whether an experts module is like Llama 4's, which is called with the hidden states alone."""
    shapes = {name: tuple(each.shape) for name, each in module.named_parameters()}
    if len(shapes["down_proj"]) != 3 or len(inspect.signature(module.forward).parameters) != 1:
        return False
    count, inner, outer = shapes.pop("down_proj")
    return shapes == {"gate_up_proj": (count, outer, 2 * inner)} and hasattr(module, "act_fn")


def _split(module: Any, fused: Fused) -> None:
    for leaf, name in _leaves(module, fused).items():
        whole = module._parameters.pop(name)
        setattr(module, name, torch.empty_like(whole, device="meta"))  # for initialisers that expect it
        values = whole.detach().mT if leaf == "weight" and module.is_transposed else whole.detach()
        count = len(fused.layers)
        for expert, own in zip(module.experts, values, strict=True):
            parts = own.chunk(count) if module.is_concatenated else [own[at::count] for at in range(count)]
            for layer, part in zip(fused.layers, parts, strict=True):
                if leaf == "weight":
                    expert.add_module(layer, nn.Linear(part.shape[1], len(part), bias=False, device="meta"))
                copy = (
                    placeholder(part.shape, part.dtype, part.device)
                    if is_placeholder(whole)
                    else part.clone(memory_format=torch.contiguous_format)
                )
                setattr(getattr(expert, layer), leaf, nn.Parameter(copy, whole.requires_grad))


def _leaves(module: Any, fused: Fused) -> dict[str, str]:
    return {"weight": fused.name, **({"bias": f"{fused.name}_bias"} if module.has_bias else {})}


def _join(module: Any, parts: list[Tensor], dim: int) -> Tensor:
    """Joins gate and up projections as the module lays them out: concatenated or interleaved."""
    dim %= parts[0].ndim
    return (
        torch.cat(parts, dim) if module.is_concatenated else torch.stack(parts, dim + 1).flatten(dim, dim + 1)
    )


def _names_on_disk(model: nn.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each fused parameter that transformers stacks on loading, with its layers' names in the files."""
    for converter in get_model_conversion_mapping(model):
        if isinstance(converter, WeightConverter):
            matches = [_PER_EXPERT.search(source.replace("\\", "")) for source in converter.source_patterns]
            if all(matches) and [type(step).__name__ for step in converter.operations] in _PLAIN_MERGES:
                target = converter.target_patterns[0].rpartition(".")[2]
                yield target, tuple(match[1] for match in matches if match)
