"""Process-wide handlers for SIGTERM and Ctrl-C, which end a run at a point from which it can resume."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Stopped(BaseException):
    """The run has been ended by the signal with this `number`."""

    def __init__(self, number: int) -> None:
        self.number = number


class Signals:
    """Turns a signal into `Stopped`: at once, or inside `deferred` by setting `pending` to its number."""

    def __init__(self) -> None:
        self.pending, self._defers = 0, False

    @contextmanager
    def handled(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Leaves the block time to write a checkpoint. A second Ctrl-C still stops it at once."""
        self._defers = True
        try:
            yield
        finally:
            self._defers = False
        if self.pending:
            raise Stopped(self.pending)

    def _receive(self, number: int, frame: Any) -> None:
        # A launcher passes Ctrl-C on to processes that have had it already, so there every one comes twice.
        is_insistent = self.pending == number == signal.SIGINT and "RANK" not in os.environ
        if is_insistent or not self._defers:
            raise Stopped(number)
        self.pending = number
