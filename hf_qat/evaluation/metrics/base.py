"""What the metrics share: a batch of logits is reduced to two numbers before `evaluate` stores it."""

from abc import ABC, abstractmethod
from tempfile import TemporaryDirectory
from typing import Any

import evaluate
import torch
from datasets import Features, Value
from torch import Tensor

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import require_same_classes

_LOGITS_AT_ONCE = 1 << 26


class TokenMean(evaluate.Metric, ABC):
    """The mean, over the tokens that count, of a figure that each token has."""

    key: str

    def __init__(self, **options: Any) -> None:
        if options.get("num_process", 1) > 1:  # such processes exchange their figures through files
            super().__init__(**{**options, "keep_in_memory": False})
            return
        # `evaluate` makes a folder even if it will write nothing, and its cache may be read-only.
        with TemporaryDirectory() as unused:
            super().__init__(**{**options, "keep_in_memory": True, "cache_dir": unused})

    def add_batch(self, *, predictions: Any, references: Any, mask: Any = None, **options: Any) -> None:
        """Adds logits. `mask` has their shape less the last dimension, and is true where they count."""
        logits = torch.as_tensor(predictions).detach()
        references = torch.as_tensor(references, device=logits.device).detach()
        if logits.ndim < 2 or not logits.is_floating_point():
            raise QATError(f"{self.key} needs logits: give predictions shaped [..., tokens, classes].")
        counted = torch.ones(logits.shape[:-1]) if mask is None else torch.as_tensor(mask)
        if counted.shape != logits.shape[:-1]:
            raise QATError(f"The mask is shaped {list(counted.shape)}: make it {list(logits.shape[:-1])}.")
        references, counted = self._aligned(logits, references, counted.to(logits.device).bool(), **options)
        size = max(1, _LOGITS_AT_ONCE // logits.shape[-1])
        flat = (tensor.flatten(0, counted.ndim - 1).split(size) for tensor in (logits, references, counted))
        total = sum(
            float(self._per_token(ours.float(), theirs)[wanted].sum())
            for ours, theirs, wanted in zip(*flat, strict=True)
        )
        self._store(total, int(counted.sum()))

    def add(self, *, prediction: Any, reference: Any, **options: Any) -> None:
        """Adds one sequence."""
        self.add_batch(predictions=prediction, references=reference, **options)

    def compute(
        self, *, predictions: Any = None, references: Any = None, shared: bool = False, **options: Any
    ) -> Any:
        """The score of all that was added. With `shared`, every rank gets that of all ranks' tokens."""
        if predictions is not None:
            self.add_batch(predictions=predictions, references=references, **options)
        self._store(0.0, 0)  # a rank may have had no tokens
        return super().compute(shared=shared)

    def _store(self, total: float, tokens: int) -> None:
        super().add_batch(predictions=[total], references=[tokens])

    @abstractmethod
    def _per_token(self, logits: Tensor, references: Tensor) -> Tensor: ...

    def _aligned(self, logits: Tensor, references: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        if references.shape[:-1] != logits.shape[:-1]:
            raise QATError(f"{self.key} compares two models: give the other's logits for the same tokens.")
        require_same_classes(references.shape[-1], logits.shape[-1])
        return references, counted

    def _from_mean(self, mean: float) -> float:
        return mean

    def _compute(self, predictions: list[float], references: list[int], shared: bool) -> dict[str, float]:
        own = (sum(predictions), sum(references))
        sums = ranks.gathered(own) if shared else [own]
        total, tokens = map(sum, zip(*sums, strict=True))
        if not tokens:
            raise QATError(f"No token counts towards {self.key}: add sequences, or mask fewer tokens.")
        return {self.key: self._from_mean(total / tokens)}

    def _info(self) -> evaluate.MetricInfo:
        # The columns hold each batch's sum and count, under the names that `evaluate.combine` passes on.
        features = Features({"predictions": Value("float64"), "references": Value("int64")})
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=features)
