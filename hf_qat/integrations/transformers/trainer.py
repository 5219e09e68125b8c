"""Extends any `Trainer` that is given a QAT model, so that a script without the plugin still calibrates.

Transformers has no event for this. But a `Trainer` that is being built asks the model's quantizer whether it
can train, and moves the layers to its device, and both of those call `notice_trainer`.
"""

from functools import cache
from typing import Any

from transformers import Trainer, TrainerCallback

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.call_stack import running_trainer
from hf_qat.integrations.transformers.read_ahead import stop_handing_back
from hf_qat.integrations.transformers.trainer_hub import ModelCardMixin, PushMixin
from hf_qat.layers.base import find_layers
from hf_qat.layers.trainable import TrainableLayer, move_hooks
from hf_qat.serialization.redaction import unsaved


class _TrainMixin:
    added_callback: type[TrainerCallback]

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.add_callback(self.added_callback)  # a Trainer has no callbacks yet when it is noticed
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.remove_callback(self.added_callback)
            stop_handing_back(self)


def watch_for_trainers(callback: type[TrainerCallback]) -> None:
    """From now on, every `Trainer` of a QAT model has this callback while it trains."""
    _TrainMixin.added_callback = callback
    move_hooks.append(notice_trainer)


def notice_trainer() -> None:
    """Gives the running `Trainer`, if it has a QAT model, a subclass of its class with our methods."""
    trainer = running_trainer()
    # A subclass may load models before it calls `Trainer.__init__`.
    if not hasattr(trainer, "accelerator") or isinstance(trainer, _TrainMixin):
        return
    if hasattr(trainer.model, "_orig_mod") and getattr(trainer.model, "is_quantized", False):
        raise QATError(
            "A Trainer takes no compiled quantized model: pass the plain one, with torch_compile=True."
        )
    if trainer.model is None or find_layers(trainer.model, TrainableLayer):  # None while `model_init` runs
        trainer.__class__ = _extended(trainer.__class__)
        trainer.args.hub_token = unsaved(trainer.args.hub_token)
        if trainer.args.push_to_hub:
            ranks.first_does(trainer.check_push)


@cache
def _extended(kind: Any) -> type:
    """TRL's cards do not call `super()`, so ours goes in front. A subclass's push reaches ours behind it."""
    bases = (_TrainMixin, ModelCardMixin, *([] if kind is Trainer else [kind]), PushMixin)
    return type(kind.__name__, bases, {"__module__": kind.__module__})
