"""Lets the training code, which the layers cannot import, know that a model may have reached a `Trainer`."""

from collections.abc import Callable

listeners: list[Callable[[], None]] = []


def announce() -> None:
    for listener in listeners:
        listener()
