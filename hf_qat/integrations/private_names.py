"""Accessors for the private names of the libraries that have no public equivalent.

This module imports nothing from hf_qat, so every layer of the package may import it.
"""

import copy
from collections.abc import Collection
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file


def meta_model(model_class: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """A model without weights, on the meta device. The options are those of `AutoModel.from_config`."""
    with torch.device("meta"):
        return model_class._from_config(config, **options)


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """The `attn_implementation` that a model with this config uses, such as "sdpa"."""
    return config._attn_implementation


def strict_fp32_modules(model: PreTrainedModel) -> Collection[str]:
    """Patterns for the modules that transformers loads in fp32, whatever dtype is asked for."""
    return model._keep_in_fp32_modules_strict or ()


def keys_ignored_on_save(model: PreTrainedModel) -> Collection[str]:
    """The keys of the state dict that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def with_weight_conversions(model: PreTrainedModel, conversions: list[Any]) -> PreTrainedModel:
    """A shallow copy of the model, for which `revert_weight_conversion` undoes exactly these conversions."""
    view = copy.copy(model)
    view._weight_conversions = conversions
    return view


def cached_file_if_present(name_or_path: Any, file: str, **hub_options: Any) -> str | None:
    """The local path of a model's file, or None if it has no such file. A failing Hub still raises."""
    return cached_file(name_or_path, file, _raise_exceptions_for_missing_entries=False, **hub_options)


def expert_gate(experts: Any) -> Any:
    """The function from joined gate and up projections to activations, or None if the module has none."""
    return getattr(experts, "_apply_gate", None)


def apply_post_expert_norm(experts: Any, outputs: Tensor, expert_indices: Tensor) -> Tensor:
    """Normalizes each row of `outputs` with its expert's norm, in a module with `has_post_expert_norm`."""
    return experts._apply_post_expert_norm(outputs, expert_indices)


def train_batch_size(trainer: Any) -> int:
    """The batch size of one process, which `auto_find_batch_size` may have lowered."""
    return trainer._train_batch_size


def use_one_gpu(arguments: Any) -> None:
    """Keeps `Trainer` from wrapping the model in `DataParallel`, as it does on a host with several GPUs."""
    arguments._n_gpu = 1


def dataset_fingerprint(dataset: Any) -> str:
    """The hash by which `datasets` identifies a `Dataset` and the transforms applied to it."""
    return dataset._fingerprint


def version_counter(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether anything watches this module's own calls."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def change_class(module: torch.nn.Module, kind: type) -> None:
    """Gives a module another class. A `device_map`'s hook would go on calling the old one's `forward`."""
    module.__class__ = kind
    if "_old_forward" in vars(module):
        module._old_forward = MethodType(kind.forward, module)  # type: ignore[assignment, attr-defined]


def mark_as_parameter(tensor: Any, is_parameter: bool) -> None:
    """Sets whether `isinstance(tensor, nn.Parameter)` holds, for an instance of a `Tensor` subclass."""
    tensor._is_param = is_parameter


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` by oneDNN, on plain tensors. The public route copies them there and back."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def specializing(variants: int) -> Any:
    """A context in which `torch.compile` takes Python floats as constants, and keeps this many variants."""
    return torch._dynamo.config.patch(recompile_limit=variants, specialize_float=True)


def release_pinned_memory() -> None:
    """Gives the system the pinned memory that torch keeps for reuse."""
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()


def compile_error() -> type[Exception]:
    """The base class of the errors that `torch.compile` raises when it cannot compile."""
    return torch._dynamo.exc.TorchDynamoException


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An assertion that a traced graph keeps, and that compiled code throws."""
    torch._assert_async(condition, message)


def compile_package(program: Any, path: str, options: dict[str, Any]) -> None:
    """Has AOTInductor compile an `ExportedProgram` into a package that LibTorch loads."""
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def compiler_cache() -> str:
    """The folder in which Inductor builds."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def load_package(path: str) -> Any:
    from torch._inductor import aoti_load_package

    return aoti_load_package(path)
