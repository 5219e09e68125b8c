"""Hooks that run whenever a trainable layer is moved or cast."""

from collections.abc import Callable

move_hooks: list[Callable[[], None]] = []


def announce() -> None:
    for hook in move_hooks:
        hook()
