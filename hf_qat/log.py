"""The package's logger and progress bars."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm.auto import tqdm

from hf_qat.errors import printable

Item = TypeVar("Item")


class _FallbackHandler(logging.Handler):
    """Prints our messages unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            label = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(f"[hf_qat] {label}{record.getMessage()}", file=sys.stderr)


def _as_text(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logger = logging.getLogger("hf_qat")
logger.addFilter(_as_text)
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


@contextmanager
def silenced(*names: str) -> Iterator[None]:
    """Disables the loggers of these names or, without names, the package's."""
    before = {each: each.disabled for each in map(logging.getLogger, names or [logger.name])}
    for each in before:
        each.disabled = True
    try:
        yield
    finally:
        for each, disabled in before.items():
            each.disabled = disabled


def say(*lines: str) -> None:
    """Prints a command's results. They may quote names and text from anyone's files."""
    encoding = sys.stdout.encoding or "utf-8"  # on Windows, a pipe's lacks most characters
    for line in lines:
        print(printable(line, keep="\n\t").encode(encoding, "backslashreplace").decode(encoding))


def progress(items: Iterable[Item], label: str, unit: str, show: bool = True) -> Iterable[Item]:
    """Iterates with a progress bar, which redraws rarely when the output is a file."""
    interval = 0.2 if sys.stderr.isatty() else 20
    visible = show and logger.isEnabledFor(logging.INFO)
    return tqdm(items, desc=label, unit=unit, disable=not visible, mininterval=interval, maxinterval=60)
