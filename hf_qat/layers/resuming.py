"""Checks a trainable layer's part of a state dict, since `Trainer` resumes from any with only a warning."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from hf_qat.errors import QATError
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme
from hf_qat.layers.weights import FROZEN_FLOAT

ID_LEAF = "grid_bits"


def resumes_in(stored_id: int, own_id: int) -> bool:
    """By two grids' `checkpoint_id`. Positive integer scales resume as signed ones, but not the reverse."""
    return stored_id in (own_id, abs(own_id))


def with_positive_scales(schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """The other schemes whose checkpoints resume in these."""
    return {
        name: replace(each, grid=replace(each.grid, signed_scales=False))
        if isinstance(each.grid, IntegerGrid)
        else each
        for name, each in schemes.items()
    }


def require_resumable(
    name: str, stored: Mapping[str, Tensor], scheme: Scheme, has_frozen_base: bool, has_update: bool
) -> None:
    """Refuses tensors that are not from a QAT checkpoint with the layer's grid and train mode."""
    if ID_LEAF not in stored:
        raise QATError(
            f"The weights given for {name} are float or packed, not a QAT checkpoint: "
            "resume from a checkpoint-N folder of a QAT run, or open them with from_pretrained."
        )
    grid, checkpoint_id = scheme.grid, int(stored[ID_LEAF])
    has_zero = "zero_point" in (stored if "base_scale" in stored else grid.specs)  # a tie stores its id alone
    if not resumes_in(checkpoint_id, grid.checkpoint_id) or has_zero != ("zero_point" in grid.specs):
        named = {each.checkpoint_id: f"grid={each.name!r}" for each in NAMED_GRIDS.values()}
        kind = "signed_scales=True" if checkpoint_id < 0 else f"symmetric={not has_zero}"
        settings = named.get(checkpoint_id, f"grid='int', bits={abs(checkpoint_id)} and {kind}")
        raise QATError(
            f"The checkpoint holds {name} with {settings}, but the model has {scheme}: load it "
            "with the QATConfig of the run being resumed."
        )
    if "weight" not in stored:
        return
    is_frozen = stored["weight"].dtype in (torch.int8, FROZEN_FLOAT)
    if (is_frozen, "lora_a" in stored) != (has_frozen_base, has_update):
        raise QATError("The checkpoint has another train_mode: use the QATConfig of the run being resumed.")
