"""How our commands behave in a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
from transformers.utils import logging as transformers_logging

from hf_qat.errors import QATError


@contextmanager
def as_command() -> Iterator[None]:
    """Bad input ends the process with its one line, which the libraries' short-lived bars do not bury."""
    transformers_logging.disable_progress_bar()
    datasets.disable_progress_bars()
    try:
        yield
    except QATError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
