"""How often two models choose the same token."""

from torch import Tensor

from hf_qat.evaluation.metrics.base import TokenMean
from hf_qat.evaluation.scoring import same_top_token


class Top1Agreement(TokenMean):
    """The share of tokens where both models' likeliest class is the same. Both inputs are logits."""

    key = "top1_agreement"

    def _per_token(self, logits: Tensor, references: Tensor) -> Tensor:
        return same_top_token(logits, references)
