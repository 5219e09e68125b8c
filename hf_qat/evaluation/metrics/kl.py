"""KL divergence from a reference model."""

from torch import Tensor

from hf_qat.evaluation.metrics.base import TokenMean


class KL(TokenMean):
    """Mean KL(reference || model) per token, in nats. Predictions and references are both logits."""

    key = "kl"

    def _per_token(self, logits: Tensor, references: Tensor) -> Tensor:
        expected = references.float().log_softmax(-1)
        gaps = logits.log_softmax(-1).neg_().add_(expected)
        # A class that the reference rules out adds nothing, though its gap is infinite.
        return gaps.mul_(expected.exp_()).masked_fill_(expected == 0, 0).sum(-1)
