"""Runs the teacher over rows that are given."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.data.batching import collated, grouped
from hf_qat.data.cache import Rows
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.layers.head import HeadSplit

_TOKENS_IN_A_PASS = 1024
_TOKENS_IN_A_BATCH = 8192
"""Each batch is a file."""


class FeatureReader:
    def __init__(self, model: PreTrainedModel, rows: Rows) -> None:
        self._model, self._rows = model, rows

    def rows_at_once(self) -> int:
        return max(1, _TOKENS_IN_A_BATCH * len(self._rows) // len(self._rows.tokens))

    @torch.no_grad()
    def __call__(self, rows: Tensor, label: str) -> tuple[None, Sequence[Tensor]]:
        model, given = self._model, [self._rows[index] for index in rows.tolist()]
        found: dict[int, Tensor] = {}
        for indices in grouped(torch.tensor([len(row["input_ids"]) for row in given]), 1, _TOKENS_IN_A_PASS):
            batch = collated([given[index] for index in indices])
            inputs = {"input_ids": batch["input_ids"].to(model.device), "use_cache": False}
            features = self._split.read(model, inputs)[0].cpu()
            for index, each, labels in zip(indices, features, batch["labels"], strict=True):
                found[index] = each[:-1][labels[1:] != IGNORED_LABEL]
        return None, [found[index] for index in range(len(given))]

    @cached_property
    def _split(self) -> HeadSplit:
        return HeadSplit(self._model)
