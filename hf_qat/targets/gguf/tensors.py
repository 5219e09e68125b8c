"""Which tensors a GGUF file has, and which of the model's each one holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import cast

from gguf import MODEL_TENSOR, TENSOR_NAMES, GGMLQuantizationType, TensorNameMap
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.layers.experts import find_experts
from hf_qat.serialization.reader import Entry, Piece
from hf_qat.targets.base import Unsupported
from hf_qat.targets.decoders import head_size
from hf_qat.targets.gguf.blocks import tensor_type
from hf_qat.targets.gguf.container import LazyTensor, scale_name
from hf_qat.targets.gguf.families import FAMILIES, OUTLIERS_BEFORE_HEAD, family_of
from hf_qat.targets.gguf.rope import interleave_halves, rope_tensors

_F32 = GGMLQuantizationType.F32
_STACKS = (MODEL_TENSOR.FFN_GATE_EXP, MODEL_TENSOR.FFN_UP_EXP, MODEL_TENSOR.FFN_DOWN_EXP)


def left_out(model: PreTrainedModel) -> list[str]:
    """The modules beside the language model, such as a vision tower, which the file does not hold."""
    if model.config.get_text_config() is model.config:
        return []
    return [f"model.{name}" for name, _ in model.base_model.named_children() if name != "language_model"]


def tensor_names(model: PreTrainedModel) -> dict[str, str]:
    """The file's name for each parameter that it holds. The model has its experts split.

    The same projection of all experts in a block is one tensor, and so is a tied pair.
    """
    family = FAMILIES[type(model).__name__]
    theirs = TensorNameMap(family.architecture, model.config.get_text_config().num_hidden_layers)
    stacked: dict[str, str] = {}
    for block, (parent, module) in enumerate(find_experts(model).items()):
        for layer, stack in zip(chain(*(each.layers for each in module.fused)), _STACKS, strict=True):
            whole = f"{TENSOR_NAMES[stack].format(bid=block)}.weight"
            stacked |= {f"{parent}.{index}.{layer}.weight": whole for index in range(len(module.experts))}
    names, absent = {}, tuple(f"{name}." for name in left_out(model))
    for key, _ in model.named_parameters(remove_duplicate=False):
        if not key.startswith(absent):
            owner = model.all_tied_weights_keys.get(key, key).replace(".language_model.", ".")
            if not (name := stacked.get(key) or theirs.get_name(owner, try_suffixes=(".weight", ".bias"))):
                raise Unsupported(f"GGUF has no place for {key}")
            names[key] = name
    return names


def layers_by_tensor(model: PreTrainedModel, layers: Iterable[str]) -> dict[str, list[str]]:
    """The named layers by the file's tensor that holds them, and so by the type that they must share.

    Layers that the file leaves out are in no group.
    """
    names, groups = tensor_names(model), defaultdict(list)
    for layer in layers:
        if name := names.get(f"{layer}.weight"):
            groups[name].append(layer)
    return dict(groups)


def file_tensors(
    model: PreTrainedModel, entries: Iterable[Entry], pieces: Callable[[Entry], Iterable[Piece]]
) -> dict[str, LazyTensor]:
    """The file's tensors under llama.cpp's names, from the model's `entries`, which `pieces` reads."""
    family, config, names = family_of(model), model.config.get_text_config(), tensor_names(model)
    members = defaultdict(list)
    for entry in entries:
        if entry.name in names:
            members[names[entry.name]].append(entry)
    tensors = _constants(rope_tensors(config))
    head = names["lm_head.weight"]
    for name, group in members.items():
        first = group[0]
        shape = (len(group), *first.shape) if is_stack(name) else first.shape
        tensor = LazyTensor(tensor_type(first), shape, partial(_in_turn, pieces, group))
        is_exact_head = (
            name == head and config.model_type in OUTLIERS_BEFORE_HEAD and _is_on_the_int_grid(first)
        )
        if is_exact_head or is_router(name):  # llama.cpp would round a 16-bit router's inputs too
            tensor = replace(tensor, kind=_F32)
        elif family.interleaves(first.module):
            tensor = replace(tensor, adapt=partial(interleave_halves, head_size=head_size(config)))
        elif family.adds_one_to(first.module):
            tensor = replace(tensor, adapt=lambda weight: weight + 1)
        tensors[name] = tensor
        if tensor.kind == GGMLQuantizationType.NVFP4:
            tensors[scale_name(name)] = LazyTensor(
                _F32, (len(group),), partial(_tensor_scales, pieces, group)
            )
    return tensors


def is_stack(name: str) -> bool:
    """Whether one of the file's tensors holds a matrix for each expert."""
    return "_exps." in name


def is_router(name: str) -> bool:
    return "ffn_gate_inp" in name


def _is_on_the_int_grid(entry: Entry) -> bool:
    return entry.scheme is not None and isinstance(entry.scheme.grid, IntegerGrid)


def _in_turn(pieces: Callable[[Entry], Iterable[Piece]], entries: list[Entry]) -> Iterable[Piece]:
    return chain.from_iterable(map(pieces, entries))


def _tensor_scales(pieces: Callable[[Entry], Iterable[Piece]], entries: list[Entry]) -> Iterator[Tensor]:
    for entry in entries:
        yield cast(QuantizedWeight, next(iter(pieces(entry)))).params.scale[0]


def _constants(values: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
    return {name: LazyTensor(_F32, tuple(each.shape), [each].copy) for name, each in values.items()}
