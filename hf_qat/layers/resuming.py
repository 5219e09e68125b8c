"""Checks a trainable layer's part of a state dict, since `Trainer` resumes from any with only a warning."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_qat.errors import QATError
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme
from hf_qat.layers.weights import FROZEN_FLOAT


def require_resumable(
    name: str, stored: Mapping[str, Tensor], scheme: Scheme, has_frozen_base: bool, has_update: bool
) -> None:
    """Refuses tensors that are not from a QAT checkpoint with the layer's grid and train mode."""
    if "grid_bits" not in stored:
        raise QATError(
            f"The weights given for {name} are float or packed, not a QAT checkpoint: "
            "resume from a checkpoint-N folder of a QAT run, or open them with from_pretrained."
        )
    grid, checkpoint_id = scheme.grid, int(stored["grid_bits"])
    has_zero = "zero_point" in (stored if "base_scale" in stored else grid.specs)  # a tie stores its id alone
    if (checkpoint_id, has_zero) != (grid.checkpoint_id, "zero_point" in grid.specs):
        named = {each.checkpoint_id: f"grid={each.name!r}" for each in NAMED_GRIDS.values()}
        settings = named.get(checkpoint_id, f"bits={checkpoint_id} and symmetric={not has_zero}")
        raise QATError(
            f"The checkpoint holds {name} with {settings}, but the model has {scheme}: load it "
            "with the QATConfig of the run being resumed."
        )
    if "weight" not in stored:
        return
    is_frozen = stored["weight"].dtype in (torch.int8, FROZEN_FLOAT)
    if (is_frozen, "lora_a" in stored) != (has_frozen_base, has_update):
        raise QATError("The checkpoint has another train_mode: use the QATConfig of the run being resumed.")
