"""The trainer for each layout, behind one interface."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from hf_qat.data.cache import Rows
from hf_qat.formats.blocks import BlockFiles
from hf_qat.formats.folder import safetensors_files
from hf_qat.layers.head import Head
from hf_qat.loading.load import load_float
from hf_qat.recipe.arguments import CHECKPOINTING
from hf_qat.recipe.layout import Layout
from hf_qat.recipe.memory import beyond_text
from hf_qat.recipe.supervisor import Supervisor
from hf_qat.training.objective import Objective
from hf_qat.training.teacher import CachedTeacher
from hf_qat.training.trainer import QATTrainer, without_dropout


class _Supervised(Trainer):
    supervisor: Supervisor

    def __init__(
        self, model: PreTrainedModel, args: TrainingArguments, train_dataset: Rows, **options: Any
    ) -> None:
        _freeze_beyond_text(model)
        if len(train_dataset) < args.train_batch_size * args.world_size:  # the last batch is the only one
            args.dataloader_drop_last = False
        super().__init__(model, args, train_dataset=train_dataset, **options)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.ddp_handler.gradient_as_bucket_view = True  # spares a copy of all gradients

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.supervisor.add_loss(float(loss))
        return loss

    def go_on_from(self, checkpoint: str | None) -> None:
        """Trainer would take one more step from a checkpoint of its last one."""
        if checkpoint is not None and not self.args.load_best_model_at_end:
            state = TrainerState.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME)))
            if state.global_step == (self.args.max_steps if self.args.max_steps > 0 else self._steps()):
                self.state = state
                return self.restore(checkpoint)
        self.train(checkpoint)

    def restore(self, checkpoint: str) -> None:
        raise NotImplementedError

    def _steps(self) -> int:
        per_epoch = math.ceil(len(self.get_train_dataloader()) / self.args.gradient_accumulation_steps)
        return math.ceil(self.args.num_train_epochs * per_epoch)

    def release(self, files: BlockFiles) -> PreTrainedModel:
        self.accelerator.free_memory()
        return self.model


class FloatTrainer(_Supervised):
    def restore(self, checkpoint: str) -> None:
        self.model.load_state_dict(load_float(checkpoint, type(self.model)).state_dict())


class WholeTrainer(_Supervised, QATTrainer):
    def restore(self, checkpoint: str) -> None:
        for file in safetensors_files(Path(checkpoint)):
            self.model.load_state_dict(load_file(file), strict=False)


class SplitTrainer(TrainerCallback):
    supervisor: Supervisor

    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        rows: Rows,
        callbacks: Sequence[TrainerCallback],
        teacher_head: Head | None,
        layout: Layout,
    ) -> None:
        # Not every build of torch has what these import.
        from hf_qat.training.parallel.loop import ParallelLoop
        from hf_qat.training.parallel.pipeline import Pipeline
        from hf_qat.training.parallel.sharded import Sharded

        _freeze_beyond_text(model)
        if getattr(args, CHECKPOINTING):
            model.gradient_checkpointing_enable(getattr(args, f"{CHECKPOINTING}_kwargs"))
        objective, self._distils = Objective(model, teacher_head), teacher_head is not None
        micro_batch = rows.tokens[:1].repeat(args.per_device_train_batch_size, 1).to(args.device)
        placement = (
            Sharded(objective)
            if layout.is_sharded
            else Pipeline(objective, layout.stages, micro_batch, args.gradient_accumulation_steps)
        )
        self.loop = ParallelLoop(model, placement, args, rows, [self, *callbacks])
        self.restore, self.release = self.loop.restore, placement.release

    @property
    def state(self) -> Any:
        return self.loop.state

    def go_on_from(self, checkpoint: str | None) -> None:
        with without_dropout(self.loop.model) if self._distils else nullcontext():
            self.loop.train(checkpoint)

    def on_step_end(self, *args: Any, **context: Any) -> None:
        self.supervisor.add_loss(self.loop.loss)


def quantized_trainer(
    model: PreTrainedModel,
    args: TrainingArguments,
    rows: tuple[Rows, Rows],
    callbacks: list[TrainerCallback],
    teacher_head: Head | None,
    layout: Layout,
) -> WholeTrainer | SplitTrainer:
    """`rows` are for training and held out. Without a teacher, the loss is the model's own."""
    if layout.is_split:
        return SplitTrainer(model, args, rows[0], callbacks, teacher_head, layout)
    return WholeTrainer(
        model,
        args,
        train_dataset=rows[0],
        eval_dataset=rows[1],
        callbacks=callbacks,
        teacher=None if teacher_head is None else CachedTeacher(teacher_head),
        distill_weight=float(teacher_head is not None),
    )


def _freeze_beyond_text(model: PreTrainedModel) -> None:
    """Data parallelism would wait for a tower's gradients, and weight decay could shrink it."""
    for module in beyond_text(model):
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
