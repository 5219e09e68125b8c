"""Has a language model write its own training text (as in LLM-QAT, Liu et al. 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.data.decoding import decoding_attention, decoding_bytes, preallocated_cache
from hf_qat.data.openings import FREE
from hf_qat.errors import QATError
from hf_qat.kernels.device import ambient_dtype, free_memory, working_memory
from hf_qat.layers.decoding import cache_keyword
from hf_qat.layers.head import HeadSplit
from hf_qat.log import progress

_CHECKED_POSITION = 7
_SHARE_OF_A_GPU = 0.6
_PROBABILITIES_AT_ONCE = 400_000


class Sampler:
    """Fills prompts at temperature 1. Each has its own random numbers, so any process can make any batch."""

    def __init__(self, model: PreTrainedModel, prompts: Tensor, seed: int) -> None:
        self._model, self._prompts = model, prompts
        self._draws = torch.rand(prompts.shape, generator=torch.Generator().manual_seed(seed))

    def sequences_at_once(self) -> int:
        device, length = self._model.device, self._prompts.shape[1]
        # A GPU takes as long for a position of few sequences as of many, and so does an offloaded model.
        room = int(_SHARE_OF_A_GPU * free_memory(device)) if device.type == "cuda" else working_memory(device)
        return max(1, room // decoding_bytes(self._model, length, ambient_dtype(device)))

    @torch.no_grad()
    def __call__(self, indices: Tensor, label: str) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns the tokens of these prompts once filled, and the hidden states that predict them."""
        model, length = self._model, self._prompts.shape[1]
        split = HeadSplit(model)
        cache_name = cache_keyword(model)
        tokens, uniform = self._prompts[indices].to(model.device), self._draws[indices].to(model.device)
        cache, written, head = preallocated_cache(model, length), None, None
        with decoding_attention(model):
            for position in progress(range(length), f"Writing text {label}", "token"):
                inputs = {"input_ids": tokens[:, position, None], cache_name: cache, "use_cache": True}
                hidden_states, live = split.read(model, inputs)
                hidden, head = hidden_states[:, 0], head or live.for_softmax()
                if written is None:  # many small tensors would keep the allocator from reusing freed logits
                    written = hidden.new_empty(len(indices), length, hidden.shape[-1])
                written[:, position] = hidden
                if position == min(_CHECKED_POSITION, length - 1):
                    _require_context_was_used(model, split, tokens[:, : position + 1], hidden)
                if position + 1 < length:
                    drawn = _draw_in_chunks(head.narrow_logits(hidden), uniform[:, position, None])
                    following = tokens[:, position + 1]
                    tokens[:, position + 1] = following.where(following != FREE, drawn)
        assert written is not None
        return tokens.cpu(), written.cpu()[:, :-1].unbind()


def _require_context_was_used(model: PreTrainedModel, split: HeadSplit, tokens: Tensor, last: Tensor) -> None:
    """Refuses a model that ignores the key-value cache, and so would see each token alone."""
    expected = split.read(model, {"input_ids": tokens, "use_cache": False})[0][:, -1].float()
    if (last - expected).norm() > 0.1 * expected.norm():
        raise QATError(
            f"{type(model).__name__} cannot write its own text, because it does not decode with a standard "
            "cache: give --train_file or --dataset_name."
        )


def _draw_in_chunks(logits: Tensor, uniform: Tensor) -> Tensor:
    """Draws a token from each row of logits. A CPU takes as many rows at once as fit in its cache."""
    count = max(1, _PROBABILITIES_AT_ONCE // logits.shape[-1]) if logits.is_cpu else len(logits)
    chunks = zip(logits.split(count), uniform.split(count), strict=True)
    return torch.cat([draw(chunk.softmax(-1, dtype=torch.float32), numbers) for chunk, numbers in chunks])


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Inverse transform sampling: one random number a row, where `multinomial` takes one a class."""
    cumulative = probabilities.cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_max(probabilities.shape[-1] - 1)
