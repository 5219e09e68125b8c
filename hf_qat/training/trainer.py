"""`Trainer`s whose loss is an `Objective`: `QATTrainer`, and the base that it shares with the recipe's."""

import os
from contextlib import ExitStack, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from hf_qat.errors import QATError
from hf_qat.integrations.peft.lora import inner_model
from hf_qat.kernels.device import computing_in
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.trainable import trainable_layers
from hf_qat.serialization.lineage import note_training
from hf_qat.training.arguments import compute_dtype
from hf_qat.training.objective import Objective
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.teacher import make_teacher


class ObjectiveTrainer(Trainer):
    """Minimizes an `Objective`, averaged over all labels of an update. Without one, it is a stock Trainer."""

    objective: Objective | None = None

    def use_objective(self, objective: Objective) -> None:
        self.objective = objective
        self.loss_is_scaled_for_ga = True  # or Trainer would divide by the accumulation steps as well

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        if self.objective is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = list(islice(epoch_iterator, num_batches))
        count = torch.tensor(sum(int(self.objective.counted(each).sum()) for each in batches), device=device)
        if self.args.average_tokens_across_devices:
            count = self.accelerator.reduce(count.float(), "mean")
        return batches, count

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        if self.objective is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss, outputs = self.summed_loss(model, inputs, return_outputs)
        if num_items_in_batch is None or not model.training:
            num_items_in_batch = int(self.objective.counted(inputs).sum())
        loss = loss.to(self.args.device) / (num_items_in_batch or 1)  # the head may be on another device
        return (loss, outputs) if return_outputs else loss

    def summed_loss(self, model: nn.Module, inputs: dict[str, Any], needs_logits: bool = False) -> Any:
        """`Objective.loss_and_outputs`, in the precision that the arguments ask for."""
        assert self.objective is not None
        # Trainer's autocast covers only the student's forward pass. fp16 would need its gradients scaled.
        in_bf16 = compute_dtype(self.args) == torch.bfloat16
        with computing_in(torch.bfloat16, self.args.device) if in_bf16 else nullcontext():
            return self.objective.loss_and_outputs(model, inputs, needs_logits)


class _DefaultPlugin(QuantizerPlugin):
    """The plugin that `QATTrainer` adds itself, and removes again if the user adds one."""


class QATTrainer(ObjectiveTrainer):
    """Trains on `distill_weight * KL(teacher || model) + (1 - distill_weight) * the model's own loss`.

    It adds a `QuantizerPlugin` unless `callbacks` has one. Other arguments are `Trainer`'s.

    Args:
        teacher: A model, or its folder or Hub id. By default it is the float model that `model` was
            quantized from. A saved model that was fine-tuned, or whose float model is gone, teaches itself.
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
        self._given_teacher = teacher
        self._head: nn.Module | None = None
        self._during_training = ExitStack()
        self._objective_for_model()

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
        objective = self._objective_for_model()
        if self._given_teacher is not None:
            note_training(objective.model, learns_data=False, has_other_teacher=True)
        self._during_training.enter_context(objective.dropout_for_training())

    def _objective_for_model(self) -> Objective:
        """Builds a new objective if the model or its head has been replaced, as `model_init` does."""
        student, objective = inner_model(self.model), self.objective
        head = student.get_output_embeddings()
        if objective is None or objective.model is not student or self._head is not head:
            self._head = head
            self._teacher = make_teacher(student, self._given_teacher, only_distils=self.distill_weight == 1)
            # FSDP frees the head's weight once the model's forward pass is over.
            keeps_head = not (is_sharded(student) or self.is_fsdp_enabled)
            objective = Objective(student, self._teacher, self.distill_weight, splits_head=keeps_head)
            self.use_objective(objective)
        return objective
