"""Checks and calibrates a model before the first step of a `Trainer`, with the plugin or without."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainerState, TrainingArguments

from hf_qat.calibration.activation_ranges import OBSERVED_TOKENS, lacks_ranges
from hf_qat.calibration.calibrate import DEFAULT_PASSES, DEFAULT_TOKENS, calibrate, observe
from hf_qat.integrations.peft.wrapping import check_adapters
from hf_qat.integrations.transformers.call_stack import running_trainer
from hf_qat.integrations.transformers.edits import adopt_new_modules
from hf_qat.integrations.trl import prepare_reference_model
from hf_qat.kernels.device import computing_in
from hf_qat.layers.base import find_layers
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.serialization.lineage import note_training
from hf_qat.training.arguments import check_arguments, compute_dtype
from hf_qat.training.calibration_data import calibration_batches


def prepared_models(model: nn.Module) -> list[PreTrainedModel]:
    """The model itself, or those inside a `PeftModel` or a module of the user's, that were loaded for QAT."""
    return [
        part for part in model.modules() if "hf_quantizer" in vars(part) and find_layers(part, TrainableLayer)
    ]


def prepare_start(
    model: nn.Module,
    args: TrainingArguments,
    state: TrainerState,
    loader: Any,
    tokens: int = DEFAULT_TOKENS,
    passes: int = DEFAULT_PASSES,
    only_distils: bool = False,
) -> None:
    """Refuses what cannot work, then calibrates on `tokens` of the loader unless that has been done."""
    batches = None
    for part in prepared_models(model):
        check_arguments(args)
        check_adapters(model, args)
        adopt_new_modules(part)
        note_training(part, learns_data=not only_distils)
        is_calibrated = all(layer.calibrated for layer in trainable_layers(part).values())
        prepare_reference_model(args, will_calibrate=bool(tokens) and not is_calibrated)
        will_calibrate = tokens and not is_calibrated and state.global_step == 0
        if not (will_calibrate or lacks_ranges(part)):
            continue
        with computing_in(compute_dtype(args), args.device):
            wanted = tokens if will_calibrate else OBSERVED_TOKENS
            batches = batches or calibration_batches(part, running_trainer(), loader, wanted)
            if will_calibrate:
                calibrate(part, batches, tokens, passes)
            else:
                observe(part, batches)
