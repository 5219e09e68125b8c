"""Notices a `Trainer` as it takes a model of ours, so that leaving out the plugin does not skip calibration.

A Trainer asks the model's quantizer whether it can train, and moves the layers to its device. Both say so.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from hf_qat.errors import QATError
from hf_qat.formats.trainer import take_over_trainer
from hf_qat.layers import arrival
from hf_qat.layers.base import find_layers
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.read_ahead import stop_handing_back
from hf_qat.training.running import running_trainer
from hf_qat.training.start import prepare_start

_noticed: WeakSet[Trainer] = WeakSet()


class _CalibrationCallback(TrainerCallback):
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **context: Any
    ) -> None:
        prepare_start(context["model"], args, state, context["train_dataloader"])


def watch_for_trainers() -> None:
    arrival.listeners.append(_notice)


def _notice() -> None:
    trainer = running_trainer()
    if not hasattr(trainer, "accelerator") or trainer in _noticed:  # a subclass may load models before that
        return
    if hasattr(trainer.model, "_orig_mod") and getattr(trainer.model, "is_quantized", False):
        raise QATError(
            "A Trainer takes no compiled quantized model: pass the plain one, with torch_compile=True."
        )
    if trainer.model is None or find_layers(trainer.model, TrainableLayer):  # None while `model_init` runs
        _noticed.add(trainer)
        take_over_trainer(trainer)
        # It has no callbacks yet, and the plugin may be added at any time before training.
        trainer.train = partial(_train, trainer, trainer.train)


def _train(trainer: Trainer, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(each, QuantizerPlugin) for each in trainer.callback_handler.callbacks):
        trainer.add_callback(_CalibrationCallback)
    try:
        return train(*args, **kwargs)
    finally:
        trainer.remove_callback(_CalibrationCallback)
        stop_handing_back(trainer)
