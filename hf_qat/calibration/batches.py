"""Turns the caller's batches into small ones that can be run many times."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.data.cache import TEACHER_FEATURES
from hf_qat.errors import QATError

_TOKENS_AT_ONCE = 1024
_TOKENS_AT_ONCE_ON_ACCELERATORS = 4096
_FIRST_TOKEN_SHARE = 1 / 16


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    tokens: int
    _root_weights: Tensor | None

    def root_weights(self, rows: Tensor) -> Tensor:
        """For `[tokens, width]` activations, the root of how much each token counts.

        Padding counts for nothing. A row's first token counts for more than others, because in most models
        every later token attends to it, so that its errors reach them all.
        """
        if self._root_weights is None or self._root_weights.numel() != len(rows):
            return torch.ones(len(rows), device=rows.device)
        return self._root_weights.flatten().to(rows.device)


def leading(batches: Sequence[Batch], tokens: int) -> Sequence[Batch]:
    """The first batches, up to the one with which all ranks together reach this many tokens."""
    totals = accumulate(batch.tokens * ranks.count() for batch in batches)
    return batches[: max(ranks.gathered(1 + sum(total < tokens for total in totals)))]


def collect(
    model: PreTrainedModel, batches: Iterable[Mapping[str, Any] | Tensor], max_tokens: int
) -> list[Batch]:
    """A rank with fewer batches than another repeats its own, so that all take the same steps."""
    own = list(_own_batches(model, batches, max_tokens / ranks.count()))
    counts = ranks.gathered(len(own))
    if not all(counts):
        each = " on every rank" if len(counts) > 1 else ""
        raise QATError(f"There is nothing to calibrate on: give at least one batch with tokens in it{each}.")
    return list(islice(cycle(own), max(counts)))


def _own_batches(
    model: PreTrainedModel, batches: Iterable[Mapping[str, Any] | Tensor], tokens: float
) -> Iterator[Batch]:
    limit = _TOKENS_AT_ONCE if model.device.type == "cpu" else _TOKENS_AT_ONCE_ON_ACCELERATORS
    for batch in batches:
        for inputs in _split(_model_inputs(model, batch), model.main_input_name, limit):
            part = _measured(inputs, inputs[model.main_input_name])
            if part.tokens:
                yield part
            if (tokens := tokens - part.tokens) <= 0:
                return


def _measured(inputs: dict[str, Any], main: Tensor) -> Batch:
    if main.is_floating_point():
        return Batch(inputs, _positions(main), None)
    mask = inputs.get("attention_mask")
    real = (
        mask != 0
        if mask is not None and mask.shape == main.shape
        else torch.ones_like(main, dtype=torch.bool)
    )
    first_weight = (real.sum(-1, keepdim=True) * _FIRST_TOKEN_SHARE).clamp_min(1)
    return Batch(inputs, int(real.sum()), torch.where(real.cumsum(-1) == 1, first_weight.sqrt(), 1) * real)


def _model_inputs(model: PreTrainedModel, batch: Mapping[str, Any] | Tensor) -> dict[str, Any]:
    inputs: Any = {model.main_input_name: batch} if isinstance(batch, Tensor) else batch
    main = inputs.get(model.main_input_name) if isinstance(inputs, Mapping) else None
    if not isinstance(main, Tensor) or main.ndim < 2:
        raise QATError(f"A batch must hold {model.main_input_name} as a tensor of rows: use a data collator.")
    # An encoder-decoder model makes its decoder's inputs from the labels.
    unused = {TEACHER_FEATURES} if model.config.is_encoder_decoder else {TEACHER_FEATURES, "labels"}
    inputs = {
        name: value.to(model.device) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
        if name not in unused
    }
    parameters = inspect.signature(model.forward).parameters
    if "use_cache" in parameters or getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    return inputs


def _split(inputs: dict[str, Any], main_name: str, limit: int) -> list[dict[str, Any]]:
    main = inputs[main_name]
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    if any(value.shape[:1] != main.shape[:1] for value in tensors.values()):
        return [inputs]
    rows = max(1, limit * len(main) // max(1, _positions(main)))
    starts = range(0, len(main), rows)
    return [{**inputs, **{name: value[at : at + rows] for name, value in tensors.items()}} for at in starts]


def _positions(main: Tensor) -> int:
    """An image or a sound counts as a few hundred tokens."""
    return 256 * len(main) if torch.is_floating_point(main) else main.numel()
