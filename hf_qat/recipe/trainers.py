"""The trainer for each layout, behind one interface."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import seed_worker

from hf_qat.data.batching import LONG_EXAMPLE, Batch, Batches
from hf_qat.data.cache import Rows
from hf_qat.formats.blocks import BlockFiles
from hf_qat.formats.folder import safetensors_files
from hf_qat.kernels.device import computing_in
from hf_qat.layers.head import Head
from hf_qat.loading.load import load_float
from hf_qat.recipe.arguments import CHECKPOINTING
from hf_qat.recipe.layout import Layout
from hf_qat.recipe.memory import beyond_text
from hf_qat.recipe.supervisor import Supervisor
from hf_qat.training.arguments import compute_dtype, data_seed
from hf_qat.training.objective import Objective, predicting
from hf_qat.training.schedule import spare_a_lone_step
from hf_qat.training.trainer import without_dropout


class _OneEpoch(Sampler[int]):
    """The indices of `Batches` in the epoch that has come."""

    def __init__(self, size: int, epoch: Callable[[], int]) -> None:
        self._size, self._epoch = size, epoch

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        first = self._epoch() * self._size
        return iter(range(first, first + self._size))


class _Supervised(Trainer):
    """A `Trainer` with the batches and the loss that all layouts share."""

    supervisor: Supervisor

    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        train_dataset: Rows,
        teacher_head: Head | None = None,
        distill_weight: float = 1.0,
        **options: Any,
    ) -> None:
        _freeze_beyond_text(model)
        self._objective = _objective(model, args, train_dataset, teacher_head, distill_weight)
        super().__init__(model, args, train_dataset=train_dataset, **options)
        # The loss is divided by the tokens of the whole accumulated batch, so Trainer must not divide again.
        self.loss_is_scaled_for_ga = True

    def get_train_dataloader(self) -> DataLoader[Batch]:
        args = self.args
        seed = None if args.train_sampling_strategy == "sequential" else data_seed(args)
        batches = Batches(
            self.train_dataset, self._train_batch_size, seed, args.world_size, args.dataloader_drop_last
        )
        steps = math.ceil(len(batches) / args.world_size / args.gradient_accumulation_steps)
        return self._loader(batches, lambda: self.state.global_step // steps)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Batch]:
        batches = Batches(self.eval_dataset, self.args.eval_batch_size, multiple=self.args.world_size)
        self._tokens_per_eval_batch = int(self.eval_dataset.mask.sum()) / len(batches)
        return self._loader(batches, lambda: 0)

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        spare_a_lone_step(self.args, num_training_steps)
        return super().create_scheduler(num_training_steps, *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        batches = list(islice(epoch_iterator, num_batches))
        count = torch.tensor(sum(int(predicting(each["labels"]).sum()) for each in batches), device=device)
        if self.args.average_tokens_across_devices:
            count = self.accelerator.reduce(count.float(), "mean")
        return batches, count

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        # Trainer's autocast covers only the model's forward pass. fp16 would need its gradients scaled.
        in_bf16 = compute_dtype(self.args) == torch.bfloat16
        with computing_in(torch.bfloat16, self.args.device) if in_bf16 else nullcontext():
            return self._objective.through(model, **inputs) / (num_items_in_batch or 1)

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        """Trainer takes the mean over batches, which this makes the mean over tokens."""
        return self.compute_loss(model, inputs, num_items_in_batch=self._tokens_per_eval_batch), None, None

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
        with _dropout_of(self._objective):
            self.train(checkpoint)

    def restore(self, checkpoint: str) -> None:
        raise NotImplementedError

    def _loader(self, batches: Batches, epoch: Callable[[], int]) -> DataLoader[Batch]:
        args = self.args
        names = (
            "num_workers",
            "pin_memory",
            "persistent_workers",
            "prefetch_factor",
            "multiprocessing_context",
        )
        loader = DataLoader(
            batches,
            sampler=_OneEpoch(len(batches), epoch),
            collate_fn=itemgetter(0),
            generator=torch.Generator(),  # else seeding the workers would shift dropout in a resumed run
            worker_init_fn=partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
            **{name: getattr(args, f"dataloader_{name}") for name in (*names, "in_order")},
        )
        return self.accelerator.prepare(loader)

    def _steps(self) -> int:
        per_epoch = math.ceil(len(self.get_train_dataloader()) / self.args.gradient_accumulation_steps)
        return math.ceil(self.args.num_train_epochs * per_epoch)

    def release(self, files: BlockFiles) -> PreTrainedModel:
        self.accelerator.free_memory()
        return self.model


class FloatTrainer(_Supervised):
    def restore(self, checkpoint: str) -> None:
        self.model.load_state_dict(load_float(checkpoint, type(self.model)).state_dict())


class WholeTrainer(_Supervised):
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
        distill_weight: float,
        layout: Layout,
    ) -> None:
        # Not every build of torch has what these import.
        from hf_qat.training.parallel.loop import ParallelLoop
        from hf_qat.training.parallel.pipeline import Pipeline
        from hf_qat.training.parallel.sharded import Sharded

        _freeze_beyond_text(model)
        if getattr(args, CHECKPOINTING):
            model.gradient_checkpointing_enable(getattr(args, f"{CHECKPOINTING}_kwargs"))
        self._objective = objective = _objective(model, args, rows, teacher_head, distill_weight)
        positions = args.per_device_train_batch_size * rows.length, int(rows.sizes.max())
        placement = (
            Sharded(objective)
            if layout.is_sharded
            else Pipeline(objective, layout.stages, args.gradient_accumulation_steps, *positions)
        )
        self.loop = ParallelLoop(model, placement, args, rows, [self, *callbacks])
        self.restore, self.release = self.loop.restore, placement.release

    @property
    def state(self) -> Any:
        return self.loop.state

    def go_on_from(self, checkpoint: str | None) -> None:
        with _dropout_of(self._objective):
            self.loop.train(checkpoint)

    def on_step_end(self, *args: Any, **context: Any) -> None:
        self.supervisor.add_loss(self.loop.loss)


def quantized_trainer(
    model: PreTrainedModel,
    args: TrainingArguments,
    rows: tuple[Rows, Rows],
    callbacks: list[TrainerCallback],
    teacher_head: Head | None,
    distill_weight: float,
    layout: Layout,
) -> WholeTrainer | SplitTrainer:
    """`rows` are for training and held out. Without a teacher, the loss is the model's own."""
    if layout.is_split:
        return SplitTrainer(model, args, rows[0], callbacks, teacher_head, distill_weight, layout)
    return WholeTrainer(
        model, args, rows[0], teacher_head, distill_weight, eval_dataset=rows[1], callbacks=callbacks
    )


def _objective(
    model: PreTrainedModel,
    args: TrainingArguments,
    rows: Rows,
    teacher_head: Head | None,
    distill_weight: float,
) -> Objective:
    usual = max(args.per_device_train_batch_size * rows.length, LONG_EXAMPLE)
    beyond = math.inf if getattr(args, CHECKPOINTING) else usual  # the model then recomputes them itself
    return Objective(model, teacher_head, distill_weight, args.label_smoothing_factor, beyond)


def _dropout_of(objective: Objective) -> AbstractContextManager[None]:
    return without_dropout(objective.model) if objective.distill_weight == 1 else nullcontext()


def _freeze_beyond_text(model: PreTrainedModel) -> None:
    """Data parallelism would wait for a tower's gradients, and weight decay could shrink it."""
    for module in beyond_text(model):
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
