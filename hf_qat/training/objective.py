"""The loss of a batch as one module, so that FSDP and a pipeline stage can wrap all of it."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.training.kl import summed_kl


def predicting(labels: Tensor) -> Tensor:
    """The positions of a causal model whose next token is learned."""
    return nn.functional.pad(labels[..., 1:] != IGNORED_LABEL, (0, 1))


def distillation_loss(
    student: Tensor, head: Head, teacher: Tensor, teacher_head: Head, outputs: Any, config: Any
) -> Tensor:
    """Summed over `[tokens, width]` features: the KL, and the balancing loss of a mixture of experts."""
    loss = summed_kl(student, head, teacher, teacher_head)
    if isinstance(balance := outputs.get("aux_loss"), Tensor):
        loss = loss + getattr(config.get_text_config(), "router_aux_loss_coef", 0) * balance * len(student)
    return loss


class Objective(nn.Module):
    """Summed over the tokens: the distillation loss or, without a teacher, the model's own loss."""

    def __init__(self, model: PreTrainedModel, teacher_head: Head | None) -> None:
        super().__init__()
        self.model, self._teacher_head = model, teacher_head
        self._split = HeadSplit(model, enabled=teacher_head is not None)

    def forward(self, input_ids: Tensor, labels: Tensor, teacher_features: Tensor | None = None) -> Tensor:
        counted = predicting(labels)
        if self._teacher_head is None or teacher_features is None:
            mean = self.model(input_ids=input_ids, labels=labels, use_cache=False).loss
            return mean.where(counted.any(), 0) * counted.sum()
        features, head, outputs = self._split.run_whole(
            self.model, {"input_ids": input_ids, "use_cache": False}
        )
        return distillation_loss(
            features[counted], head, teacher_features[counted], self._teacher_head, outputs, self.model.config
        )
