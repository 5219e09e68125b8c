"""Turns the caller's batches into small ones that can be run many times."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, cycle, islice, pairwise
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.errors import QATError

_TOKENS_AT_ONCE = 1024
_TOKENS_AT_ONCE_ON_ACCELERATORS = 4096
_FIRST_TOKEN_SHARE = 1 / 16


@dataclass(frozen=True)
class Batch:
    """The arguments of one forward pass, with how many real tokens they hold and how much each counts."""

    inputs: dict[str, Any]
    tokens: int
    _root_weights: tuple[Tensor, ...]
    """The root of each token's weight, for the main input and, if there is one, for the decoder's."""

    def root_weights(self, activations: Tensor) -> Tensor:
        """For `[tokens, width]` activations, the root of how much each token counts.

        Padding counts for nothing. A sequence's first token counts for more than others, because in most
        models it is the attention sink, so that its errors reach every later token.
        """
        matching = [weights for weights in self._root_weights if weights.numel() == len(activations)]
        if not matching:
            return torch.ones(len(activations), device=activations.device)
        # With as many tokens on both sides, the activations may be either's.
        return reduce(torch.maximum, (weights.flatten() for weights in matching)).to(activations.device)

    def without_padding(self) -> list["Batch"]:
        """Padded text as one batch for each sequence, for whatever cannot weigh its tokens."""
        ids, mask = self.inputs.get("input_ids"), self.inputs.get("attention_mask")
        others = {name: self.inputs[name] for name in self.inputs.keys() - {"input_ids", "attention_mask"}}
        is_padded = ids is not None and mask is not None and mask.shape == ids.shape and not mask.all()
        if not is_padded or others.keys() - {"use_cache"}:
            return [self]
        return [measured({**others, "input_ids": each[None]}, each[None]) for each in self.sequences()]

    def sequences(self) -> list[Tensor]:
        """The token ids of each sequence, without its padding."""
        ids = self.inputs["input_ids"]
        is_real = self.root_weights(ids.flatten()).view_as(ids) > 0
        return [sequence[real] for sequence, real in zip(ids, is_real, strict=True) if real.any()]


def total_tokens(batches: Sequence[Batch]) -> int:
    """Over all ranks, which must all call it."""
    return sum(ranks.gathered(sum(batch.tokens for batch in batches)))


def leading(batches: Sequence[Batch], tokens: int) -> Sequence[Batch]:
    """The first batches, up to the one with which all ranks together reach this many tokens."""
    totals = accumulate(batch.tokens * ranks.count() for batch in batches)
    return batches[: max(ranks.gathered(1 + sum(total < tokens for total in totals)))]


def collect(
    model: PreTrainedModel, batches: Iterable[Mapping[str, Any] | Tensor], max_tokens: int
) -> list[Batch]:
    """Reads up to `max_tokens`. A rank with fewer batches repeats its own, so that all take as many steps."""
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
            part = measured(inputs, inputs[model.main_input_name])
            if part.tokens:
                yield part
            if (tokens := tokens - part.tokens) <= 0:
                return


def measured(inputs: dict[str, Any], main: Tensor, first_token_share: float = _FIRST_TOKEN_SHARE) -> Batch:
    """Weighs the tokens: a sequence's first counts for the given share of it, and at least for one."""
    decoder = () if (labels := inputs.get("labels")) is None else ((labels != IGNORED_LABEL).float(),)
    if main.is_floating_point():
        return Batch(inputs, _positions(main), decoder)
    mask = inputs.get("attention_mask")
    real = (mask if mask is not None and mask.shape == main.shape else torch.ones_like(main)) != 0
    is_first = inputs["position_ids"] == 0 if _is_flattened(inputs, main) else real.cumsum(-1) == 1
    length = real.sum(-1, keepdim=True) / (is_first & real).sum(-1, keepdim=True).clamp_min(1)
    weights = torch.where(is_first, (length * first_token_share).clamp_min(1).sqrt(), 1) * real
    return Batch(inputs, int(real.sum()), (weights, *decoder))


def _is_flattened(inputs: dict[str, Any], main: Tensor) -> bool:
    """TRL's packing joins a batch into one sequence, whose positions start again with each document."""
    positions = inputs.get("position_ids")
    is_single = main.ndim == 2 and len(main) == 1 and inputs.get("attention_mask") is None
    return is_single and positions is not None and positions.shape == main.shape


def count_tokens(model: PreTrainedModel, batch: Mapping[str, Any]) -> int:
    inputs = _model_inputs(model, batch)
    return measured(inputs, inputs[model.main_input_name]).tokens


def holds_inputs(model: PreTrainedModel, batch: Any) -> bool:
    main = batch.get(model.main_input_name) if isinstance(batch, Mapping) else None
    return isinstance(main, Tensor) and main.ndim >= 2


def _model_inputs(model: PreTrainedModel, batch: Mapping[str, Any] | Tensor) -> dict[str, Any]:
    inputs: Any = {model.main_input_name: batch} if isinstance(batch, Tensor) else batch
    if not holds_inputs(model, inputs):
        raise QATError(f"A batch must hold {model.main_input_name} as a batched tensor: use a data collator.")
    # Collators add keys for their trainer's loss. A decoder's inputs are made from the labels.
    parameters = inspect.signature(type(model).forward).parameters
    used = {*parameters, model.main_input_name, "attention_mask", "position_ids"}
    if not (model.config.is_encoder_decoder and model.can_generate()):
        used.discard("labels")
    inputs = {name: value for name, value in inputs.items() if name in used}
    return send_to_device(inputs, model.device) | without_cache(model)


def is_causal_lm(model: PreTrainedModel) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def without_cache(model: PreTrainedModel) -> dict[str, bool]:
    """The argument that turns the model's cache off. A block that is run again would attend to stale keys."""
    parameters = inspect.signature(type(model).forward).parameters
    # A multimodal model hands it on to its language model, whose config alone tells of the cache.
    hands_on = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)] if hands_on else [model]
    has_cache = "use_cache" in parameters or any(getattr(each.config, "use_cache", False) for each in parts)
    return {"use_cache": False} if has_cache else {}


def _split(inputs: dict[str, Any], main_name: str, limit: int) -> list[dict[str, Any]]:
    """Cuts the inputs between sequences, into parts of about `limit` tokens."""
    main = inputs[main_name]
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    if any(value.shape[:1] != main.shape[:1] for value in tensors.values()):
        return [inputs]
    if _is_flattened(inputs, main) and all(value.shape == main.shape for value in tensors.values()):
        cuts = [0]
        for start in inputs["position_ids"][0].eq(0).nonzero().flatten().tolist():
            cuts += [start] if start - cuts[-1] >= limit else []
        spans = pairwise([*cuts, main.shape[1]])
        return [{**inputs, **{name: value[:, a:b] for name, value in tensors.items()}} for a, b in spans]
    size = max(1, limit * len(main) // max(1, _positions(main)))
    starts = range(0, len(main), size)
    return [{**inputs, **{name: value[at : at + size] for name, value in tensors.items()}} for at in starts]


def _positions(main: Tensor) -> int:
    """An image or a sound counts as a few hundred tokens."""
    return 256 * len(main) if torch.is_floating_point(main) else main.numel()
