"""KL divergence from a reference model."""

from torch import Tensor

from hf_qat.evaluation.metrics.base import TokenMean
from hf_qat.evaluation.scoring import token_kl


class KL(TokenMean):
    """Mean KL(reference || model) per token, in nats. Predictions and references are both logits."""

    key = "kl"

    def _per_token(self, logits: Tensor, references: Tensor) -> Tensor:
        return token_kl(logits, references)
