"""The `HfQuantizer`s that `from_pretrained` finds in its registry."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.grids.activations import static_range
from hf_qat.grids.latent import BASES, GAINS, LatentState, compact
from hf_qat.integrations.peft.float_adapters import note_adapted
from hf_qat.integrations.private_names import strict_fp32_modules
from hf_qat.integrations.transformers.adding_grids import add_grids, add_meta_grids
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.continuing import continuing
from hf_qat.integrations.transformers.offloaded import SkippedBlocks
from hf_qat.integrations.transformers.saving import take_over_saving
from hf_qat.integrations.transformers.source import (
    holds_experts_apart,
    require_finite_parameters,
    require_some_loaded,
    source_of,
)
from hf_qat.integrations.transformers.stored_layers import StoredLayers
from hf_qat.integrations.transformers.trainer import notice_trainer
from hf_qat.kernels.device import release_freed_memory
from hf_qat.kernels.packed_weight import PackedWeight, Stored
from hf_qat.layers.experts import fuse_experts, fused_experts, fused_parts, merges_experts, split_experts
from hf_qat.layers.inputs import OBSERVED
from hf_qat.layers.packed import make_packed
from hf_qat.layers.plan import make_plan
from hf_qat.layers.roles import UNSUPPORTED
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.summary import describe_plan, expected_bytes, megabytes
from hf_qat.layers.unquantized_parameters import is_rounded_on_saving, use_all_as_saved
from hf_qat.layers.weights import FROZEN_FLOAT
from hf_qat.log import logger
from hf_qat.serialization.compressed_tensors import compressed_tensors_obstacle
from hf_qat.serialization.inventory import Inventory, take_inventory
from hf_qat.serialization.lineage import ADAPTED, inherited_lineage
from hf_qat.serialization.manifest import PACKED_METHOD, TRAINABLE_METHOD, Manifest
from hf_qat.serialization.source import Source
from hf_qat.serialization.tensors import PackedRows
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.table import check_target, require_compressed_tensors

_GRID_LEAVES = (*BASES.values(), *GAINS.values(), *OBSERVED)


class _Quantizer(HfQuantizer):
    """What both quantizers share. It stays on the model, and holds what saving needs to know."""

    is_compileable = True
    manifest: Manifest
    source: Source
    source_uses_cache = source_ties_embeddings = False
    _are_split = _is_placed = False
    training_is_noted = False
    """Whether the manifest's lineage accounts for the training so far."""
    has_learned_data = False
    """Whether the model has been fine-tuned, not only distilled, since it was loaded."""
    inventory: Inventory
    to_save: tuple[dict[str, Tensor], dict[str, str]] | None = None
    """The tensors and the metadata for the files, while the writer is at work."""

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._is_placed = isinstance(device_map, dict)
        if self._is_placed:
            _refuse_offloading(device_map)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        """Once the devices are chosen, this only sizes one large allocation that would ignore our limits."""
        return 0 if self._is_placed else super().param_element_size(model, param_name, param)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        if self.to_save is None:
            raise QATError("The class's save_pretrained cannot pack: call model.save_pretrained(folder).")
        return self.to_save

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Experts that are split already must not be merged."""
        self._conversions = copy.deepcopy(weight_conversions)
        return [each for each in weight_conversions if not (self._are_split and merges_experts(each))]

    def _begin_loading(self, model: PreTrainedModel, files: list[str] | None) -> PreTrainedModel:
        """Opens the source, and returns `model`, or a copy with split experts if it has fused ones.

        If the files hold the experts apart, `model`'s own are split now. Otherwise they are loaded fused.
        """
        self.source = source_of(model, files)
        if (text := getattr(model.config, "text_config", None)) is not None:
            vars(text).pop("quantization_config", None)  # the copy that is saved for text-only classes
        # Transformers can only expand its patterns of ties while the float parameters exist.
        parts = [(name, part) for name, part in model.named_modules() if isinstance(part, PreTrainedModel)]
        self._declared_ties = [(name, part, part.get_expanded_tied_weights_keys()) for name, part in parts]
        if not fused_experts(model):
            return model
        split_experts(split := copy.deepcopy(model))
        self._are_split = holds_experts_apart(self.source, split, files)
        if self._are_split:
            split_experts(model)
        return split

    def _take_inventory(self, model: PreTrainedModel) -> None:
        self.inventory = take_inventory(model, self.source, self._conversions, with_values=ranks.is_first())
        if carried := list(self.inventory.carried):
            model.register_load_state_dict_pre_hook(_skip_carried)
        if carried and self.source.manifest is None:  # said once, and not for each saved model that is scored
            logger.info(
                "%d tensors that the class does not model, such as %s, are carried over.",
                len(carried),
                carried[0],
            )
        for reason in dict.fromkeys(self.inventory.dropped.values()):
            keys = [key for key, each in self.inventory.dropped.items() if each == reason]
            logger.info("%d tensors, such as %s, will not be saved: each is %s.", len(keys), keys[0], reason)

    def _take_over_saving(self, model: PreTrainedModel) -> None:
        self.source_uses_cache = getattr(model.config, "use_cache", False)
        self.source_ties_embeddings = getattr(model.config, "tie_word_embeddings", False)
        take_over_saving(model)

        # Quantized layers tie themselves; `tie_weights` would take their computed weight for a parameter.
        for prefix, part, ties in self._declared_ties:
            part._tied_weights_keys = {
                user: owner
                for user, owner in ties.items()
                if f"{prefix}.{user}".lstrip(".").removesuffix(".weight") not in self.manifest.schemes
            }
        del self._declared_ties


@register_quantizer(TRAINABLE_METHOD)
class TrainableQuantizer(_Quantizer):
    """Prepares a float model, one of our checkpoints or one of our finished models for training."""

    quantization_config: QATConfig
    is_trainable = True

    @property
    def is_qat_trainable(self) -> bool:
        notice_trainer()  # only a Trainer that is being built asks
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Small updates vanish in 16 bits, so the live model is fp32 and `dtype` is that of its files."""
        self.saved_dtype = dtype
        return torch.float32

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        planned = self._begin_loading(model, checkpoint_files)
        saved = self.source.manifest  # from the folder: the caller may have put another config in its place
        self.training_is_noted = saved is not None and saved.layout == "checkpoint"
        if saved is not None:
            self.quantization_config = continuing(self.quantization_config, saved, planned)
        self.plan = make_plan(planned, self.quantization_config, saved.schemes if saved else None)
        # A run that is under way was approved by the rules of its day.
        is_resumed = saved and saved.layout == "checkpoint" and saved.schemes == self.plan.schemes
        approved = saved.settings.get("target", []) if saved and is_resumed else []
        self._targets = [target for target in self.quantization_config.target if target not in approved]
        for target in self._targets:
            check_target(target, planned, self.plan.schemes, self.source)
        if self.saved_dtype == torch.float32:  # TRL asks for it by default, and it would double the files
            self.saved_dtype = _source_dtype(self.source)
        for line in describe_plan(self.plan):
            (logger.warning if UNSUPPORTED in line else logger.info)("%s", line)
        sizes = (megabytes(expected_bytes(planned, plan, self.saved_dtype)) for plan in (self.plan, None))
        logger.info("Saved weights will take %s, against %s in float.", *sizes)

        self._others = SkippedBlocks(model)
        self.stored = None
        if saved is not None:
            self.stored = StoredLayers(model, self.source, self._others.hold)
        parts = fused_parts(planned)
        for key, weight in model.named_parameters(remove_duplicate=False):
            if all(part.removesuffix(".weight") in self.plan.schemes for part in parts.get(key, [key])):
                weight.data = weight.data.to(self._float_dtype)  # on meta; loading casts to this
        if ranks.count() > 1 and self.stored is None and not fused_experts(model):
            add_meta_grids(model, self.plan, self.quantization_config)
        self._others.take_out()

    @property
    def _float_dtype(self) -> torch.dtype:
        return torch.float32 if self.quantization_config.train_mode == "full" else FROZEN_FLOAT

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        _refuse_offloading(getattr(model, "hf_device_map", {}))
        self._others.put_back()
        if fused_experts(model) and is_sharded(model):
            raise QATError(
                "DistributedConfig cannot shard experts that are fused in their files: use Trainer's fsdp=."
            )
        split_experts(model)
        self.starts_from_float = self.stored is None
        grids = self._reopen(self.stored) if self.stored else {}
        del self.stored, self._others
        self._take_inventory(model)
        require_some_loaded(model, self.inventory, self.plan)
        require_finite_parameters(model, self.inventory, self.source.name)
        tied_to = add_grids(model, self.plan, self.quantization_config, grids)
        use_all_as_saved(model, self.saved_dtype)

        saved, dtype = self.source.manifest, str(self.saved_dtype).removeprefix("torch.")
        settings = self.quantization_config.to_dict()
        del settings["quant_method"]
        settings |= inherited_lineage(self.source)
        self.manifest = Manifest(
            "checkpoint",
            self.plan.schemes,
            tied_to,
            self.plan.left_in_float,
            dtype,
            saved.base_model if saved else self.source.name or None,
            settings,
        )
        if saved is not None and ADAPTED in saved.settings:
            note_adapted(model)
        self._take_over_saving(model)
        if obstacle := compressed_tensors_obstacle(model):
            require_compressed_tensors(self._targets, obstacle)
            logger.info("Loading the saved model will need `import hf_qat`, because %s.", obstacle)
        return model

    def _reopen(self, stored: StoredLayers) -> dict[str, dict[str, Tensor]]:
        """Gives stored layers float weights again. Returns the grids of those whose scheme is unchanged."""
        grids = {}
        for name in stored.owners():
            tensors, scheme = stored.take(name), stored.schemes[name]
            unchanged = self.plan.schemes.get(name) == scheme
            if unchanged and stored.layout == "checkpoint":
                latent = LatentState.of(tensors).latent(scheme.grid)
                grids[name] = {leaf: tensors[leaf] for leaf in _GRID_LEAVES if leaf in tensors}
            else:
                weight = stored.unpack(name, tensors)
                latent = weight.dequantize()
                if unchanged:
                    grids[name] = {BASES[field]: each for field, each in weight.params.by_name().items()}
                    if weight.input_scale is not None:
                        grids[name]["input_range"] = static_range(weight.input_scale, scheme.activations)
            if unchanged and self.quantization_config.train_mode != "full":
                base = compact(latent, scheme.grid, LatentState.of(grids[name]).frozen)
                stored.set_weight(name, base, base.dtype)
            else:
                stored.set_weight(
                    name, latent, self._float_dtype if name in self.plan.schemes else torch.float32
                )
        stored.retie()
        return grids


@register_quantizer(PACKED_METHOD)
class PackedQuantizer(_Quantizer):
    """Loads one of our saved models for inference."""

    requires_calibration = True
    is_trainable = False

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        self._begin_loading(model, checkpoint_files)
        if (saved := self.source.manifest) is None:
            raise QATError("These weights come without the config.json that hf_qat saved: restore it.")
        if any(scheme.activations for scheme in saved.schemes.values()):
            self.quantization_config.dequantize = False  # a float layer would not round its inputs
        self.stored = StoredLayers(model, self.source)
        self.manifest = replace(saved, schemes=self.stored.schemes, tied_to=self.stored.tied_to)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        _refuse_offloading(getattr(model, "hf_device_map", {}))
        stored, dtype = self.stored, model.config.dtype
        del self.stored
        if stored.layout == "checkpoint":
            _round_as_trained(model, getattr(torch, self.manifest.dtype))
        if self.quantization_config.dequantize:
            for name in stored.owners():
                stored.set_weight(name, stored.unpack(name, stored.take(name)).dequantize(), dtype)
            stored.retie()
            fuse_experts(model)
            return model

        may_widen = _widening_is_cheap(stored)
        for name in stored.owners():
            module = model.get_submodule(name)
            tensors = stored.take(name)
            weight: Stored = (
                stored.unpack(name, tensors)
                if stored.layout == "checkpoint"
                else PackedRows(tensors, stored.schemes[name], stored.layout)
            )
            make_packed(module, PackedWeight(weight, dtype, may_widen))
            release_freed_memory()
        for user, owner in stored.tied_to.items():
            stored.take(user)
            make_packed(model.get_submodule(user), model.get_submodule(owner).packed)
        self._take_inventory(model)
        self._take_over_saving(model)
        return model


def _refuse_offloading(device_map: dict[str, Any]) -> None:
    devices = {str(device) for device in device_map.values()}
    if "disk" in devices or ("cpu" in devices and len(devices) > 1):
        raise QATError(
            "Quantized layers cannot be offloaded: use a device_map without 'disk' or 'cpu' parts."
        )


def _round_as_trained(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """A checkpoint holds unquantized parameters in fp32, but training used them rounded to `dtype`."""
    for key, parameter in model.named_parameters():
        if is_rounded_on_saving(key, parameter, strict_fp32_modules(model)):
            parameter.data = parameter.data.to(dtype).to(parameter.dtype)


def _source_dtype(source: Source) -> torch.dtype:
    saved = source.manifest
    dtype = getattr(torch, saved.dtype) if saved else WeightFiles(source.weight_files()).main_dtype()
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


def _skip_carried(model: PreTrainedModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Drops the carried-over tensors from a checkpoint, since Trainer would warn of them on resuming."""
    for key in model.hf_quantizer.inventory.carried:
        state.pop(prefix + key, None)


def _widening_is_cheap(stored: StoredLayers) -> bool:
    """Whether holding 2- and 3-bit codes, which have no kernel, in four bits costs at most 8% more memory."""
    bits = [(stored.sizes[name], stored.schemes[name].grid.bits) for name in stored.owners()]
    return sum(size * max(each, 4) for size, each in bits) <= 1.08 * sum(size * each for size, each in bits)
