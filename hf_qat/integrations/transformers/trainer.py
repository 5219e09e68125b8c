"""Extends any `Trainer` that is given a QAT model, so that a script without the plugin still calibrates.

Transformers has no event for this. But a `Trainer` that is being built asks the model's quantizer whether it
can train, and moves the layers to its device, and both of those call `notice_trainer`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain
from typing import Any

from transformers import Trainer, TrainerCallback

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.integrations.private_names import use_one_gpu
from hf_qat.integrations.transformers.call_stack import running_trainer
from hf_qat.integrations.transformers.trainer_hub import ModelCardMixin, PushMixin
from hf_qat.layers.base import find_layers
from hf_qat.layers.states import calibrate_if_due
from hf_qat.layers.trainable import TrainableLayer, move_hooks
from hf_qat.log import logger
from hf_qat.serialization.redaction import unsaved

ONE_GPU = "Using the first GPU alone. To use them all, start with `accelerate launch --multi_gpu`."
_END = object()


class _TrainMixin:
    added_callback: type[TrainerCallback]

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.add_callback(self.added_callback)  # a Trainer has no callbacks yet when it is noticed
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.remove_callback(self.added_callback)
            _stop_handing_back(self)

    # What is scored or saved is never the float model of a late start.
    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        calibrate_if_due(self.model)
        return super().evaluate(*args, **kwargs)  # type: ignore[misc]

    def predict(self: Any, *args: Any, **kwargs: Any) -> Any:
        calibrate_if_due(self.model)
        return super().predict(*args, **kwargs)  # type: ignore[misc]

    def save_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        calibrate_if_due(self.model)
        return super().save_model(*args, **kwargs)  # type: ignore[misc]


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
        if trainer.args.n_gpu > 1 and not hasattr(trainer.model, "hf_device_map"):
            use_one_gpu(trainer.args)  # `DataParallel` cannot copy quantized layers
            logger.warning("%s", ONE_GPU)
        if trainer.args.push_to_hub:
            ranks.first_does(trainer.check_push)


@cache
def _extended(kind: Any) -> type:
    """TRL's cards do not call `super()`, so ours goes in front. A subclass's push reaches ours behind it."""
    bases = (_TrainMixin, ModelCardMixin, *([] if kind is Trainer else [kind]), PushMixin)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def read_ahead(trainer: Trainer, loader: Iterable[Any], is_enough: Callable[[Any], bool]) -> None:
    """Reads the first batches until `is_enough`, and hands them back, as a loader may give them only once.

    All ranks read as many, because a loader may connect them.
    """
    _stop_handing_back(trainer)
    source, batches, is_done = iter(loader), [], False
    while not is_done:
        batch = next(source, _END)
        batches += [] if batch is _END else [batch]
        outcomes = ranks.gathered(None if batch is _END else is_enough(batch))
        is_done = None in outcomes or all(outcomes)
    trainer.get_batch_samples = _FirstEpoch(trainer.get_batch_samples, chain(batches, source))


def _stop_handing_back(trainer: Trainer) -> None:
    """Undoes `read_ahead`, so that a later run starts from the loader's first batch."""
    if isinstance(trainer.get_batch_samples, _FirstEpoch):
        trainer.get_batch_samples = trainer.get_batch_samples.stock


class _FirstEpoch:
    """Wraps `Trainer.get_batch_samples`, so that the first epoch reads from the iterator that we started."""

    def __init__(self, stock: Callable[..., Any], batches: Iterator[Any]) -> None:
        self.stock, self._batches = stock, batches
        self._replaced: Iterator[Any] | None = None

    def __call__(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._replaced is None:
            self._replaced = epoch_iterator
        elif self._replaced is not epoch_iterator:
            self._batches = epoch_iterator
        return self.stock(self._batches, *args, **kwargs)
