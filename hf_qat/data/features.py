"""Runs the teacher over rows that are given."""

from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.layers.head import HeadSplit

_TOKENS_IN_A_PASS = 1024
_TOKENS_IN_A_BATCH = 8192
"""Each batch is a file."""


class FeatureReader:
    def __init__(self, model: PreTrainedModel, tokens: Tensor) -> None:
        self._model, self._tokens = model, tokens

    def rows_at_once(self) -> int:
        return max(1, _TOKENS_IN_A_BATCH // self._tokens.shape[1])

    @torch.no_grad()
    def __call__(self, rows: Tensor, label: str) -> tuple[Tensor, Tensor]:
        model, tokens = self._model, self._tokens[rows]
        features = [
            self._split.read(model, {"input_ids": part.to(model.device), "use_cache": False})[0].cpu()
            for part in tokens.split(max(1, _TOKENS_IN_A_PASS // tokens.shape[1]))
        ]
        return tokens, torch.cat(features)

    @cached_property
    def _split(self) -> HeadSplit:
        return HeadSplit(self._model)
