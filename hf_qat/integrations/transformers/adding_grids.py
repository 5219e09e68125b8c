"""Gives the planned layers their grids once the weights are loaded."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.grids.activations import FP4
from hf_qat.grids.grid import Grid
from hf_qat.grids.latent import BASES, GAINS
from hf_qat.integrations.fsdp import make_shardable
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.edits import allow_edits
from hf_qat.layers.base import oriented
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.offloading import is_placeholder, placeholder
from hf_qat.layers.plan import Plan
from hf_qat.layers.roles import TASK_HEAD, fused_sets
from hf_qat.layers.shards import fill_shard, is_sharded, whole
from hf_qat.layers.trainable import STATE, make_trainable, trainable_layers
from hf_qat.log import logger


def add_meta_grids(model: PreTrainedModel, plan: Plan, config: QATConfig) -> None:
    """Adds the grids' parameters on the meta device, since `DistributedConfig` shards before it loads."""
    for name, scheme in plan.schemes.items():
        module = model.get_submodule(name)
        # Like the weights, the grids of a tied pair are shared only after loading.
        matrix = oriented(module, module.weight)
        for leaf, like in _grid_parameters(matrix, scheme.grid, config).items():
            setattr(module, leaf, nn.Parameter(torch.empty(like.shape, device="meta"), like.requires_grad))
    leaves = "|".join(map(re.escape, STATE[1:]))
    model._keys_to_ignore_on_load_missing = {
        *(model._keys_to_ignore_on_load_missing or ()),
        rf"\.({leaves})$",
    }


def add_grids(
    model: PreTrainedModel, plan: Plan, config: QATConfig, stored: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, str]:
    """Makes the planned layers trainable, from round-to-nearest or a `stored` grid. Returns their ties."""
    # Loading unties a pair whose stored values differ, so ties are only final now.
    tied_to = {
        user: owner
        for user, owner in plan.tied_to.items()
        if model.get_submodule(user).weight is model.get_submodule(owner).weight
    }
    is_frozen, has_meta_grids = config.train_mode != "full", is_sharded(model)
    if has_meta_grids and (is_frozen or stored):
        raise QATError(
            "DistributedConfig takes a float model and train_mode='full': use the recipe for others."
        )
    if has_meta_grids:
        _refuse_uneven_ties(model)
    shared = _tensor_scales(model, plan, stored)
    for name in sorted(plan.schemes, key=lambda name: name in tied_to):
        owner, module, scheme = tied_to.get(name, name), model.get_submodule(name), plan.schemes[name]
        state = dict(model.get_submodule(owner)._parameters)
        if name == owner:
            weight = module.weight.requires_grad_(not is_frozen)
            matrix = oriented(module, whole(weight))
            for leaf, fresh in _grid_parameters(matrix, scheme.grid, config, shared[name]).items():
                if has_meta_grids:
                    fill_shard(state[leaf].requires_grad_(fresh.requires_grad), fresh)
                else:
                    state[leaf] = fresh
        layer = make_trainable(module, scheme, state, is_frozen)
        for leaf, value in stored.get(owner, {}).items():
            getattr(layer, leaf).detach().copy_(value)
        layer.calibrated = owner in stored
    _share_input_ranges(model, plan)
    if ranks.count() > 1:
        make_shardable(model)
    if is_frozen:
        _freeze_float_matrices(model, plan)
    if config.train_mode == "scales" and not any(layer.gains for layer in trainable_layers(model).values()):
        logger.warning("The grid's scales are fixed, so only norms and biases train: use train_mode='lora'.")
    allow_edits(model)
    return tied_to


def _tensor_scales(
    model: PreTrainedModel, plan: Plan, stored: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, Tensor | None]:
    """Each layer's per-tensor scale, or None. Layers that a runtime fuses share it; a stored one stays."""
    scales: dict[str, Tensor | None] = {}
    for names in fused_sets(plan.schemes):
        weights = (whole(model.get_submodule(name).weight) for name in names)
        fitted = plan.schemes[names[0]].grid.fit_shared(weights)
        kept = (stored[name]["base_scale"][0, 0] for name in names if name in stored)
        scales |= dict.fromkeys(names, fitted if fitted is None else next(kept, fitted))
    return scales


def _share_input_ranges(model: PreTrainedModel, plan: Plan) -> None:
    """vLLM keeps one NVFP4 input scale for a fused layer, and some kernels one for all experts of a block."""
    layers, routed = trainable_layers(model), expert_parts(model)
    for names in fused_sets({name: each for name, each in plan.schemes.items() if each.activations == FP4}):
        owner = re.sub(r"\.\d+(?=\.\w+$)", "", names[0]) if layers[names[0]] in routed else names[0]
        for name in names:
            layers[name].range_owner = owner


def _refuse_uneven_ties(model: PreTrainedModel) -> None:
    """FSDP pads each side's shard into a copy of its own, and the optimizer updates only one of them."""
    for user, owner in model.all_tied_weights_keys.items():
        weight: Any = model.get_parameter(owner)
        if hasattr(weight, "device_mesh") and len(weight) % weight.device_mesh.size(-1):
            raise QATError(
                f"DistributedConfig lets {user} drift from {owner}, whose {len(weight)} rows do not divide "
                "among the ranks: pad them by resize_token_embeddings(pad_to_multiple_of=64)."
            )


def _grid_parameters(
    matrix: Tensor, grid: Grid, config: QATConfig, shared: Tensor | None = None
) -> dict[str, nn.Parameter]:
    """A layer's parameters beside its weight, for round-to-nearest. A placeholder gets placeholders."""
    rows, width = matrix.shape
    lora_rank = config.lora_rank if config.train_mode == "lora" else 0
    if is_placeholder(matrix) or matrix.is_meta:
        new = partial(placeholder, dtype=torch.float32, device=matrix.device)
        params = {name: new((rows, spec.blocks(width))) for name, spec in grid.specs.items()}
        lora_a = new((lora_rank, width))
    else:
        new = partial(torch.zeros, dtype=torch.float32, device=matrix.device)
        params = grid.round_to_nearest(matrix, shared).map(Tensor.contiguous).by_name()
        # At this size, an update of Adam moves the weights as far as it would in full training.
        lora_a = torch.randn(lora_rank, width, generator=torch.Generator().manual_seed(0), device="cpu")
        lora_a = (lora_a / lora_rank**0.5).to(matrix.device, torch.float32)
    learned = [name for name, spec in grid.specs.items() if spec.is_learned]
    state = {GAINS[name]: nn.Parameter(new(params[name].shape)) for name in learned}
    state |= {BASES[name]: nn.Parameter(values, False) for name, values in params.items()}
    if lora_rank:
        state |= {"lora_a": nn.Parameter(lora_a), "lora_b": nn.Parameter(new((rows, lora_rank)))}
    return state


def _freeze_float_matrices(model: PreTrainedModel, plan: Plan) -> None:
    """Freezes the matrices that are left in float, but for a task head, which may be freshly initialised."""
    for name, parameter in model.named_parameters():
        reason = plan.left_in_float.get(name) or plan.left_in_float.get(name.removesuffix(".weight"))
        if reason not in (None, TASK_HEAD):
            parameter.requires_grad_(False)
