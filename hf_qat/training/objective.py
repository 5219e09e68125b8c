"""The loss of a batch as one module, so that FSDP and a pipeline stage can wrap all of it."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.stacks import recomputing, wrapped
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.layers.base import find_blocks
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.training.kl import Term, cross_entropy_term, kl_term, summed_kl, summed_loss


def predicting(labels: Tensor) -> Tensor:
    """The positions of a causal model whose next token is learned."""
    return nn.functional.pad(labels[..., 1:] != IGNORED_LABEL, (0, 1))


def distillation_loss(
    student: Tensor, head: Head, teacher: Tensor, teacher_head: Head, outputs: Any, config: Any
) -> Tensor:
    """Summed over `[tokens, width]` features: the KL, and the balancing loss of a mixture of experts."""
    return summed_kl(student, head, teacher, teacher_head) + _balancing_loss(outputs, config) * len(student)


def _balancing_loss(outputs: Any, config: Any) -> Tensor | float:
    if not isinstance(balance := outputs.get("aux_loss"), Tensor):
        return 0.0
    config = config.get_text_config()
    return getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0)) * balance


class Objective(nn.Module):
    """`distill_weight * KL(teacher || model) + (1 - distill_weight) * cross-entropy`, summed over the labels.

    It takes the batches of `hf_qat.data.batching`. Without a teacher's head, the weight is 0.
    A batch of more than `recomputes_beyond` positions has the activations of its `blocks` recomputed.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        teacher_head: Head | None,
        distill_weight: float = 1.0,
        label_smoothing: float = 0.0,
        recomputes_beyond: float = math.inf,
    ) -> None:
        super().__init__()
        self.model, self._teacher_head, self._smoothing = model, teacher_head, label_smoothing
        self.distill_weight = 0.0 if teacher_head is None else distill_weight
        self._split = HeadSplit(model)
        self.blocks, self._recomputes_beyond = list(find_blocks(model).values()), recomputes_beyond

    def forward(self, **batch: Tensor) -> Tensor:
        return self.through(self.model, **batch)

    def through(
        self,
        wrapper: Callable[..., Any],
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        teacher_features: Tensor | None = None,
    ) -> Tensor:
        """`wrapper` runs the model, as data parallelism does."""
        inputs = {"input_ids": input_ids, "use_cache": False}
        # No token sees the padding that follows it, so only a balancing loss needs the mask.
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            inputs["attention_mask"] = attention_mask
        with wrapped(self.blocks if input_ids.numel() > self._recomputes_beyond else [], recomputing):
            features, head, outputs = self._split.run_whole(wrapper, inputs)
        counted, terms = predicting(labels), list[tuple[float, Term]]()
        if self.distill_weight > 0:
            assert teacher_features is not None and self._teacher_head is not None
            terms.append((self.distill_weight, kl_term(teacher_features, self._teacher_head)))
        if self.distill_weight < 1:
            targets = labels.roll(-1, -1)[counted]
            terms.append((1 - self.distill_weight, cross_entropy_term(targets, self._smoothing)))
        features = features[counted]
        return summed_loss(features, head, terms) + _balancing_loss(outputs, self.model.config) * len(
            features
        )
