"""How a callback finds its `Trainer`, of which no event tells it."""

import inspect
from typing import Any

from transformers import Trainer


def running_trainer() -> Any:
    """The innermost `Trainer` with a method under way, `__init__` included, or None."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]
