"""The float model's outputs on the scoring texts, and the KL from it on rows of tokens."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scoring import WINDOW_LENGTH, Reference, token_kl
from hf_qat.integrations.transformers.load import load_float


@lru_cache(maxsize=2)
def references_of(name: str, texts: tuple[str, ...], length: int, count: int) -> dict[str, Reference]:
    model, tokenizer, references = load_float(name), AutoTokenizer.from_pretrained(name), {}
    for label, _, path in (text.partition("=") for text in texts):
        files = Measure(tokenizer, [model], length, windows=count).read([path])
        references[label if length == WINDOW_LENGTH else f"{label} at {length:,}"] = Reference(model, files)
    return references


@torch.no_grad()
def mean_kl(teacher: PreTrainedModel, model: PreTrainedModel, batches: Iterable[Tensor]) -> float:
    """The batches must be of one size."""
    means = [
        token_kl(*(each(batch).logits.flatten(0, 1) for each in (model, teacher))).mean() for batch in batches
    ]
    return float(torch.stack(means).mean())
