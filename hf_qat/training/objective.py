"""The training loss, shared by `QATTrainer`, the recipe's trainers and the loop for FSDP and pipelines."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.batches import is_causal_lm, without_cache
from hf_qat.calibration.stacks import recomputing, wrapped
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.sequences import TEACHER_HIDDEN_STATES
from hf_qat.errors import QATError
from hf_qat.layers.base import find_blocks
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.training.kl import Term, cross_entropy_term, kl_term, summed_loss
from hf_qat.training.teacher import LiveTeacher


class Objective(nn.Module):
    """`distill_weight * KL(teacher || model) + (1 - distill_weight) * task loss`, summed over the labels.

    A mixture of experts adds its load-balancing loss. The objective is a module so that FSDP or a pipeline
    stage can wrap the model together with the loss, which uses the head's weight after the forward pass.

    Args:
        model: The student.
        teacher: A `LiveTeacher` runs on each batch, which may be of any task, and the task loss is the
            model's own. Otherwise the batches are those of `hf_qat.data.batching`, and the task loss is
            next-token cross-entropy: a `Head` turns their cached `teacher_hidden_states` into the teacher's
            logits, and None means no distillation.
        distill_weight: From 0 to 1.
        label_smoothing: Of the next-token cross-entropy.
        recomputes_beyond: A batch with more positions than this runs under activation checkpointing.
        splits_head: Whether a causal model's logits may be computed in chunks, outside its forward pass.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        teacher: LiveTeacher | Head | None,
        distill_weight: float = 1.0,
        label_smoothing: float = 0.0,
        recomputes_beyond: float = math.inf,
        splits_head: bool = True,
    ) -> None:
        super().__init__()
        self.model, self.teacher, self._smoothing = model, teacher, label_smoothing
        self.distill_weight = 0.0 if teacher is None else distill_weight
        self.blocks, self._recomputes_beyond = list(find_blocks(model).values()), recomputes_beyond
        self._uses_model_loss = isinstance(teacher, LiveTeacher)
        self._is_causal = is_causal_lm(model) or not self._uses_model_loss
        self._split = HeadSplit(model, enabled=self._is_causal and splits_head)

    def forward(self, **batch: Any) -> Tensor:
        return self.loss_and_outputs(self.model, batch)[0]

    def loss_and_outputs(
        self, run: Callable[..., Any], batch: Mapping[str, Any], needs_logits: bool = False
    ) -> tuple[Tensor, Any]:
        """The summed loss and the model's outputs. `run` is the model or a wrapper around it, such as DDP."""
        weight, labels, inputs = self.distill_weight, batch.get("labels"), self._inputs(batch)
        teacher, teacher_head = (
            self.teacher(inputs)
            if isinstance(self.teacher, LiveTeacher)
            else (batch.get(TEACHER_HIDDEN_STATES), self.teacher)
        )
        counted = self.counted(batch)
        with wrapped(self.blocks if counted.numel() > self._recomputes_beyond else [], recomputing):
            if needs_logits or (self._uses_model_loss and weight < 1):
                outputs = run(**{**batch, **inputs})
                student, head = outputs["logits"], Head()
            else:
                student, head, outputs = self._split.run_whole(run, inputs)
        student = student if head.weight is None else student.to(head.weight.device)
        counted = counted.to(student.device)
        is_multi_label = not self._is_causal and _is_multi_label(self.model.config, labels, student)
        student = _counted_outputs(student, counted, is_multi_label)
        if head.weight is None and student.shape[-1] == 1:
            raise QATError("A model with one output has no distribution to distil: use distill_weight=0.")

        terms: list[tuple[float, Term]] = []
        if weight > 0:
            assert teacher is not None and teacher_head is not None
            teacher = _counted_outputs(teacher.to(student.device), counted, is_multi_label)
            terms.append((1 if self._uses_model_loss else weight, kl_term(teacher, teacher_head)))
        if weight < 1 and not self._uses_model_loss:
            targets = batch["labels"].to(student.device).roll(-1, -1)[counted]
            terms.append((1 - weight, cross_entropy_term(targets, self._smoothing)))
        loss = summed_loss(student, head, terms) + self._balancing_loss(outputs) * len(student)
        if self._uses_model_loss:
            loss = self._mix_with_model_loss(loss, len(student), outputs, counted.sum())
        return loss, outputs

    def counted(self, batch: Mapping[str, Any]) -> Tensor:
        """A mask of the outputs in the loss: those with a label or, without labels, all but padding."""
        labels = batch.get("labels")
        if labels is None:
            if batch.get("attention_mask") is not None:
                return batch["attention_mask"].bool()
            return torch.ones_like(batch[self.model.main_input_name], dtype=torch.bool)
        has_label = labels != IGNORED_LABEL
        return nn.functional.pad(has_label[..., 1:], (0, 1)) if self._is_causal else has_label

    @contextmanager
    def dropout_for_training(self) -> Iterator[None]:
        """Turns dropout off in pure distillation, since the teacher has none to match."""
        # `eval()` would switch activation checkpointing off as well.
        rates = [
            (module, name, value)
            for module in (self.model.modules() if self.distill_weight == 1 else ())
            for name, value in vars(module).items()
            if isinstance(value, float)
            and (name.endswith(("dropout", "dropout_prob", "layerdrop")) or isinstance(module, nn.Dropout))
        ]
        for module, name, _ in rates:
            setattr(module, name, 0.0)
        try:
            yield
        finally:
            for module, name, value in rates:
                setattr(module, name, value)

    def _inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a forward pass whose own loss is not needed."""
        unused = {"labels", TEACHER_HIDDEN_STATES} if self._is_causal else set()
        is_balanced = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        if not (self._uses_model_loss or is_balanced):
            unused.add("attention_mask")  # our batches are padded on the right, where no token attends
        # With a cache, a model attends across the documents of a packed sequence.
        no_cache = {"use_cache": False} if self._is_causal else without_cache(self.model)
        return {key: value for key, value in batch.items() if key not in unused} | no_cache

    def _balancing_loss(self, outputs: Any) -> Tensor | float:
        if not isinstance(balance := outputs.get("aux_loss"), Tensor):
            return 0.0
        config = self.model.config.get_text_config()
        return getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0)) * balance

    def _mix_with_model_loss(self, distillation: Tensor, size: int, outputs: Any, count: Tensor) -> Tensor:
        """Weighs a sum over `size` outputs and the model's mean loss alike, as sums over `count` labels."""
        loss = self.distill_weight * distillation * count / max(1, size)
        if self.distill_weight == 1:
            return loss
        if outputs.get("loss") is None:
            raise QATError("distill_weight below 1 needs the model's own loss: add labels to the data.")
        return loss + (1 - self.distill_weight) * outputs["loss"].where(count > 0, 0) * count


def _counted_outputs(outputs: Tensor, counted: Tensor, is_multi_label: bool) -> Tensor:
    """Logits or hidden states as `[outputs, width]`, masked by `counted` if it has an entry for each."""
    if is_multi_label:  # each logit is a softmax over two classes
        outputs = nn.functional.pad(outputs.unsqueeze(-1), (1, 0))
    return (outputs[counted] if counted.shape == outputs.shape[:-1] else outputs).flatten(0, -2)


def _is_multi_label(config: Any, labels: Tensor | None, logits: Tensor) -> bool:
    kind = getattr(config, "problem_type", None)
    if kind == "regression":
        raise QATError("A regression model has no distribution to distil: use distill_weight=0.")
    is_multi_hot = labels is not None and labels.is_floating_point() and labels.shape == logits.shape
    return kind == "multi_label_classification" or (kind is None and is_multi_hot and logits.shape[-1] > 1)
