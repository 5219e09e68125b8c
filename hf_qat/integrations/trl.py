"""The reference model of TRL's preference and reinforcement-learning trainers, such as DPO and GRPO."""

from torch import nn
from transformers import TrainingArguments

from hf_qat.errors import QATError
from hf_qat.integrations.transformers.call_stack import running_trainer
from hf_qat.layers.base import find_layers
from hf_qat.layers.states import make_float
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger


def prepare_reference_model(args: TrainingArguments, will_calibrate: bool) -> None:
    """Makes sure that the reference is never the uncalibrated, round-to-nearest model."""
    if getattr(args, "sync_ref_model", False):
        raise QATError("sync_ref_model cannot average weights that lie on different grids: switch it off.")
    reference = getattr(running_trainer(), "ref_model", None)
    layers = find_layers(reference, TrainableLayer).values() if isinstance(reference, nn.Module) else ()
    is_rounded = bool(layers) and not any(layer.calibrated for layer in layers)
    if getattr(args, "precompute_ref_log_probs", False):
        if will_calibrate and (reference is None or is_rounded):
            raise QATError(
                "precompute_ref_log_probs has scored the model before its calibration: pass the float model "
                "as ref_model, call hf_qat.calibrate before building the trainer, or switch it off."
            )
    elif reference is not None and is_rounded:  # TRL loads it with the quantization_config that it was given
        make_float(reference)
        logger.info("The reference model uses its float weights.")
