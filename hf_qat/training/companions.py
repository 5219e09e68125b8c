"""What the plugin has to check or settle when PEFT or one of TRL's trainers is in use."""

from torch import nn
from transformers import TrainingArguments

from hf_qat.errors import QATError
from hf_qat.layers.adapters import inner_model, is_from_peft
from hf_qat.layers.base import find_layers
from hf_qat.layers.states import make_float
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger
from hf_qat.training.running import running_trainer


def check_adapters(model: nn.Module, args: TrainingArguments) -> None:
    if not any(map(is_from_peft, model.modules())):
        return
    if inner_model(model) is model:
        raise QATError("An injected adapter cannot be saved in checkpoints: use peft.get_peft_model.")
    if args.fsdp:
        raise QATError('PEFT with QAT does not run under FSDP: use DDP, or QATConfig(train_mode="lora").')


def settle_reference(args: TrainingArguments, will_calibrate: bool) -> None:
    """Keeps preference training from holding the model to its round-to-nearest start."""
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
