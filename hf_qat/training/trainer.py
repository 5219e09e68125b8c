"""A `Trainer` that distils from the float model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from hf_qat.calibration.batches import without_cache
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.errors import QATError
from hf_qat.formats.lineage import note_training
from hf_qat.kernels.device import computing_in
from hf_qat.layers.adapters import inner_model
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.layers.sharding import is_sharded
from hf_qat.layers.trainable import trainable_layers
from hf_qat.training.arguments import compute_dtype
from hf_qat.training.objective import distillation_loss, predicting
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.teacher import make_teacher


class _DefaultPlugin(QuantizerPlugin):
    """Gives way to one that the user adds."""


class QATTrainer(Trainer):
    """Trains on `distill_weight * KL(teacher || model) + (1 - distill_weight) * the model's own loss`.

    It adds a `QuantizerPlugin` unless `callbacks` has one. Other arguments are `Trainer`'s.

    Args:
        teacher: A model, or its folder or Hub id. By default, the float model that `model` descends from,
            or a saved model itself if it is fine-tuned or that float model is gone.
        distill_weight: From 0 to 1. At 1, labels are optional and dropout is off.
    """

    def __init__(
        self,
        *args: Any,
        teacher: PreTrainedModel | str | os.PathLike[str] | None = None,
        distill_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if not 0 <= distill_weight <= 1:
            raise QATError(f"distill_weight={distill_weight} cannot work: use a number from 0 to 1.")
        super().__init__(*args, **kwargs)
        trainable_layers(self.model)
        if not any(isinstance(each, QuantizerPlugin) for each in self.callback_handler.callbacks):
            self.add_callback(_DefaultPlugin())
        self.distill_weight = distill_weight
        if distill_weight == 0:
            return
        if self.compute_loss_func is not None or self.label_smoother is not None:
            raise QATError(
                "compute_loss_func and label smoothing need distill_weight=0: drop them or set it."
            )
        # The loss is divided by the tokens of the whole accumulated batch, so Trainer must not divide again.
        self.loss_is_scaled_for_ga = True
        self._given_teacher = teacher
        self._student: Any = None
        self._head: nn.Module | None = None
        self._during_training = ExitStack()
        self._follow_model()

    def add_callback(self, callback: Any) -> None:
        if issubclass(callback if isinstance(callback, type) else type(callback), QuantizerPlugin):
            self.remove_callback(_DefaultPlugin)
        super().add_callback(callback)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.distill_weight == 0:
            return super().train(*args, **kwargs)
        with self._during_training:
            if self.model_init is None:
                self._begin_training()
            return super().train(*args, **kwargs)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        self.model = super().call_model_init(*args, **kwargs)
        if getattr(self, "is_in_train", False) and self.distill_weight:
            self._begin_training()
        return self.model

    def _begin_training(self) -> None:
        self._follow_model()
        if self._given_teacher is not None:
            note_training(self._student, learns_data=False, has_other_teacher=True)
        if self.distill_weight == 1:
            self._during_training.enter_context(without_dropout(self.model))

    def _follow_model(self) -> None:
        """The model may be another by now, as with `model_init`, or have another head."""
        student, teacher = inner_model(self.model), self._given_teacher
        self._is_causal = student.can_generate() and not student.config.is_encoder_decoder
        # FSDP frees the head's weight once the forward pass is over.
        is_whole = not (is_sharded(student) or self.is_fsdp_enabled)
        if self._student is not student or self._head is not student.get_output_embeddings():
            self._student, self._head = student, student.get_output_embeddings()
            self._split = HeadSplit(student, enabled=self._is_causal and is_whole)
            self._teacher = make_teacher(student, teacher, self._is_causal, self.distill_weight == 1)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self.distill_weight and batches:
            count = torch.tensor(sum(int(self._counted(batch).sum()) for batch in batches), device=device)
            count = self.accelerator.reduce(count.float(), "mean")
        return batches, count

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        if self.distill_weight == 0:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # Trainer's autocast covers only the student's forward pass. fp16 would need its gradients scaled.
        in_bf16 = compute_dtype(self.args) == torch.bfloat16
        with computing_in(torch.bfloat16, self.args.device) if in_bf16 else nullcontext():
            loss, outputs = self._distillation_loss(model, inputs, return_outputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _distillation_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool,
        num_items_in_batch: Tensor | int | None,
    ) -> tuple[Tensor, Any]:
        # With a cache, a model attends across the documents of a packed row. Trainer turns off the student's.
        inputs = {**inputs, **without_cache(self._student)}
        unlabelled = {
            key: value for key, value in inputs.items() if not (self._is_causal and key == "labels")
        }
        teacher, teacher_head = self._teacher(unlabelled)
        if self.distill_weight == 1 and not return_outputs:
            student, head, outputs = self._split.run_whole(model, unlabelled)
        else:
            outputs = model(**inputs)
            student, head = outputs["logits"], Head()
        if _has_independent_classes(self.model.config, inputs.get("labels"), student):
            student, teacher = (nn.functional.pad(each.unsqueeze(-1), (1, 0)) for each in (student, teacher))

        counted = self._counted(inputs).to(student.device)
        count = counted.sum()
        selected = counted if counted.shape == student.shape[:-1] else ...
        student, teacher = (
            student[selected].flatten(0, -2),
            teacher.to(student.device)[selected].flatten(0, -2),
        )
        if head.weight is None and student.shape[-1] == 1:
            raise QATError("A model with one output has no distribution to distil: use distill_weight=0.")
        loss = distillation_loss(student, head, teacher, teacher_head, outputs, self._student.config)
        loss = self.distill_weight * loss * count / max(1, len(student))
        if self.distill_weight < 1:
            if outputs.get("loss") is None:
                raise QATError("distill_weight below 1 needs the model's own loss: add labels to the data.")
            loss = loss + (1 - self.distill_weight) * outputs["loss"].where(count > 0, 0) * count
        total = num_items_in_batch if model.training and num_items_in_batch is not None else count
        return loss / torch.as_tensor(total).clamp_min(1), outputs

    def _counted(self, batch: Mapping[str, Any]) -> Tensor:
        """The outputs that the loss covers: those with a label or, without labels, all but padding."""
        labels = batch.get("labels")
        if labels is None:
            if batch.get("attention_mask") is not None:
                return batch["attention_mask"].bool()
            return torch.ones_like(batch[self.model.main_input_name], dtype=torch.bool)
        return predicting(labels) if self._is_causal else labels != IGNORED_LABEL


def _has_independent_classes(config: Any, labels: Tensor | None, logits: Tensor) -> bool:
    """Then each logit is a choice between two, not one of a softmax."""
    kind = getattr(config, "problem_type", None)
    if kind == "regression":
        raise QATError("A regression model has no distribution to distil: use distill_weight=0.")
    is_multi_hot = labels is not None and labels.is_floating_point() and labels.shape == logits.shape
    return kind == "multi_label_classification" or (kind is None and is_multi_hot and logits.shape[-1] > 1)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """The teacher has none to match. `eval()` would switch activation checkpointing off as well."""
    rates = [
        (module, name, value)
        for module in model.modules()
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
