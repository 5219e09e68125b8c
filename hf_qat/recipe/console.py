"""How our commands behave in a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
from accelerate.utils.memory import should_reduce_batch_size
from transformers.utils import logging as transformers_logging

from hf_qat.errors import GateMissed, QATError
from hf_qat.recipe.stopping import Stopped

_OUT_OF_MEMORY = (
    "error: The device ran out of memory: lower --per_device_train_batch_size, add --gradient_checkpointing "
    "or use --train_mode lora (see `hf-qat plan`). The first two keep the calibration, and "
    "--resume_from_checkpoint goes on from a checkpoint."
)


@contextmanager
def as_command() -> Iterator[None]:
    """Bad input ends the process with its one line, which the libraries' short-lived bars do not bury."""
    transformers_logging.disable_progress_bar()
    datasets.disable_progress_bars()
    try:
        yield
    except QATError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(3 if isinstance(error, GateMissed) else 2) from None
    except Stopped as stop:
        print("Stopped: run the same command to go on from here.", file=sys.stderr)
        raise SystemExit(128 + stop.number) from None
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or should_reduce_batch_size(error)):
            raise
        print(_OUT_OF_MEMORY, file=sys.stderr)
        raise SystemExit(1) from None
