"""Reads the first batches of a `Trainer` early and hands them back, as a loader may give them only once."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from transformers import Trainer

from hf_qat import ranks

_END = object()


def read_ahead(trainer: Trainer, loader: Iterable[Any], is_enough: Callable[[Any], bool]) -> None:
    """Shows `is_enough` one batch after another. All ranks read as many, as a loader may connect them."""
    stop_handing_back(trainer)
    source, batches, is_done = iter(loader), [], False
    while not is_done:
        batch = next(source, _END)
        batches += [] if batch is _END else [batch]
        outcomes = ranks.gathered(None if batch is _END else is_enough(batch))
        is_done = None in outcomes or all(outcomes)
    trainer.get_batch_samples = _FirstEpoch(trainer.get_batch_samples, chain(batches, source))


def stop_handing_back(trainer: Trainer) -> None:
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
