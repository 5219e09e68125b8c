"""Has a language model write its own training text (as in LLM-QAT, Liu et al. 2023)."""

import inspect
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.data.decoding import decoding_attention, preallocated_cache, rows_that_fit
from hf_qat.data.openings import FREE
from hf_qat.errors import QATError
from hf_qat.layers.head import HeadSplit
from hf_qat.log import progress

_CHECKED_POSITION = 7
_PROBABILITIES_AT_ONCE = 400_000


def sample(model: PreTrainedModel, prompts: Tensor, seed: int) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Fills the prompts at temperature 1. Yields batches of tokens with the features that predicted them."""
    sampler = Sampler(model, prompts, seed)
    count = -(-len(prompts) // sampler.rows_at_once())
    for number, rows in enumerate(torch.arange(len(prompts)).tensor_split(count), 1):
        yield sampler(rows, f"{number}/{count}")


class Sampler:
    """Each row has its own random numbers, so batches can be made in any order and by any process."""

    def __init__(self, model: PreTrainedModel, prompts: Tensor, seed: int) -> None:
        self._model, self._prompts = model, prompts
        self._draws = torch.rand(prompts.shape, generator=torch.Generator().manual_seed(seed))

    def rows_at_once(self) -> int:
        return rows_that_fit(self._model, self._prompts.shape[1])

    @torch.no_grad()
    def __call__(self, rows: Tensor, label: str) -> tuple[Tensor, Sequence[Tensor]]:
        model, length = self._model, self._prompts.shape[1]
        split = HeadSplit(model)
        cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        tokens, uniform = self._prompts[rows].to(model.device), self._draws[rows].to(model.device)
        cache, written, head = preallocated_cache(model, length), None, None
        with decoding_attention(model):
            for position in progress(range(length), f"Writing text {label}", "token"):
                inputs = {"input_ids": tokens[:, position, None], cache_name: cache, "use_cache": True}
                features, live = split.read(model, inputs)
                head = head or live.for_softmax()
                if written is None:  # many small tensors would keep the allocator from reusing freed logits
                    written = features.new_empty(len(rows), length, features.shape[-1])
                written[:, position] = features[:, 0]
                if position == min(_CHECKED_POSITION, length - 1):
                    _require_context_was_used(model, split, tokens[:, : position + 1], features[:, 0])
                if position + 1 < length:
                    drawn = _draw_by_runs(head.narrow_logits(features[:, 0]), uniform[:, position, None])
                    tokens[:, position + 1] = tokens[:, position + 1].where(
                        tokens[:, position + 1] != FREE, drawn
                    )
        assert written is not None
        return tokens.cpu(), written.cpu()[:, :-1].unbind()


def _require_context_was_used(model: PreTrainedModel, split: HeadSplit, tokens: Tensor, last: Tensor) -> None:
    """A model that ignores our cache would see each token alone."""
    expected = split.read(model, {"input_ids": tokens, "use_cache": False})[0][:, -1].float()
    if (last - expected).norm() > 0.1 * expected.norm():
        raise QATError(
            f"{type(model).__name__} cannot write its own text, because it does not decode with a standard "
            "cache: give --train_file or --dataset_name."
        )


def _draw_by_runs(logits: Tensor, uniform: Tensor) -> Tensor:
    """On a CPU, as many rows at a time as stay in its cache."""
    count = max(1, _PROBABILITIES_AT_ONCE // logits.shape[-1]) if logits.is_cpu else len(logits)
    runs = zip(logits.split(count), uniform.split(count), strict=True)
    return torch.cat([draw(run.softmax(-1, dtype=torch.float32), numbers) for run, numbers in runs])


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """By the inverse of the distribution: one random number a row, where `multinomial` takes one a class."""
    cumulative = probabilities.cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_max(probabilities.shape[-1] - 1)
