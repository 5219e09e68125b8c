"""Builds vLLM's model for a folder and runs its weight loaders, up to where kernels would repack."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

_RENDEZVOUS = TemporaryDirectory()
_UNSET = 0x5A
"""Every byte of a parameter before loading."""


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    unread: set[str]
    """The files' tensors that the loaders did not touch."""


def load(folder: Path, as_draft: bool) -> Loaded:
    """The draft is the model of the multi-token prediction layers, for speculative decoding."""
    speculation = {"method": "mtp", "num_speculative_tokens": 1} if as_draft else None
    config = EngineArgs(
        str(folder), enforce_eager=True, max_model_len=32, speculative_config=speculation
    ).create_engine_config()
    model_config = config.speculative_config.draft_model_config if as_draft else config.model_config
    loader, reads = get_model_loader(config.load_config), _Reads()
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{_RENDEZVOUS.name}/store", 0, "gloo")
        destroy_model_parallel()  # the groups depend on whether the model has experts
        initialize_model_parallel()
        model = loader.create_model(config, model_config)
        for parameter in model.parameters():
            parameter.untyped_storage().fill_(_UNSET)
        with reads:
            model.load_weights(reads.watch(loader.get_all_weights(model_config, model)))
    return Loaded(model, {name for name, _ in reads.waiting.values()})


def is_unset(parameter: Tensor) -> bool:
    return parameter.numel() > 0 and bool((parameter.data.reshape(-1).view(torch.uint8) == _UNSET).all())


class _Reads(TorchDispatchMode):
    """Many loaders skip a name that they do not know, so this sees which tensors' values are used."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: dict[int, tuple[str, Tensor]] = {}

    def watch(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            own = tensor.clone()
            self.waiting[own.untyped_storage().data_ptr()] = name, own
            yield name, own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            for operand in tree_leaves(args):
                if isinstance(operand, Tensor):
                    self.waiting.pop(operand.untyped_storage().data_ptr(), None)
        return func(*args, **kwargs or {})
