"""How a callback finds its `Trainer`, of which no event tells it."""

import inspect
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import CallbackHandler


def running_trainer() -> Any:
    """The innermost `Trainer` with a method under way, `__init__` included, or None."""
    return _innermost(Trainer)


def running_handler() -> Any:
    """The `CallbackHandler` that is calling, or None. The loop for FSDP and pipelines has no `Trainer`."""
    return _innermost(CallbackHandler)


def _innermost(kind: type) -> Any:
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]
