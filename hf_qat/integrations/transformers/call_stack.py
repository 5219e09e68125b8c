"""Reads from the call stack what transformers does not pass to its callbacks and quantizers."""

import inspect
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import CallbackHandler


def running_trainer() -> Any:
    """The innermost `Trainer` with a method under way, `__init__` included, or None."""
    return _caller_locals(lambda frame: isinstance(frame.f_locals.get("self"), Trainer)).get("self")


def running_handler() -> Any:
    """The `CallbackHandler` that is calling, or None. The loop for FSDP and pipelines has no `Trainer`."""
    return _caller_locals(lambda frame: isinstance(frame.f_locals.get("self"), CallbackHandler)).get("self")


def from_pretrained_options() -> dict[str, Any]:
    """The variant and the Hub options, such as the revision and token, of the running `from_pretrained`."""
    variables = _caller_locals(
        lambda frame: frame.f_code.co_name == "from_pretrained" and "download_kwargs" in frame.f_locals
    )
    return {**variables.get("download_kwargs", {}), "variant": variables.get("variant")}


def _caller_locals(is_wanted: Callable[[FrameType], bool]) -> Mapping[str, Any]:
    frame = inspect.currentframe()
    while frame is not None and not is_wanted(frame):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals
