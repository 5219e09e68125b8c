"""Trainers for tokenized sequences that carry their teacher's hidden states, so that no teacher is loaded.

`SequenceTrainer` serves one device and data parallelism, and `ParallelTrainer` FSDP and pipelines. They have
the same arguments, batches and loss.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel, Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import (
    CallbackHandler,
    DefaultFlowCallback,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, seed_worker

from hf_qat import ranks
from hf_qat.data.batching import LONG_EXAMPLE, Batch, Batches
from hf_qat.data.sequences import Sequences
from hf_qat.integrations.private_names import train_batch_size
from hf_qat.integrations.transformers.load import load_float
from hf_qat.kernels.device import computing_in
from hf_qat.layers.base import find_layers
from hf_qat.layers.head import Head
from hf_qat.layers.roles import OTHER_MODALITY, float_roles
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.serialization.folder import weight_files
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.training.arguments import CHECKPOINTING, compute_dtype, data_seed, skip_warmup_of_single_step
from hf_qat.training.fresh_tokens import FreshTokens
from hf_qat.training.objective import Objective
from hf_qat.training.parallel.layout import ProcessLayout
from hf_qat.training.rates import embedding_rate, give_own_rate, own_embedding
from hf_qat.training.trainer import ObjectiveTrainer

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "persistent_workers"),
    *("prefetch_factor", "multiprocessing_context", "in_order"),
)


class SequenceTrainer(ObjectiveTrainer):
    """A `Trainer` for a quantized or a float model.

    Args:
        teacher_head: Turns the cached hidden states into the teacher's logits. None if the loss has no KL.
        distill_weight: The share of the loss that is KL from the teacher. The rest is cross-entropy.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        train_dataset: Sequences,
        teacher_head: Head | None = None,
        distill_weight: float = 1.0,
        **options: Any,
    ) -> None:
        objective = _objective(model, args, train_dataset, teacher_head, distill_weight)
        super().__init__(model, args, train_dataset=train_dataset, **options)
        self.use_objective(objective)
        self._embedding_rate = _embedding_rate(model, args, train_dataset, args.world_size, distill_weight)
        self.accelerator.ddp_handler.gradient_as_bucket_view = True  # spares a copy of all gradients
        self.report_loss: Callable[[float], None] = lambda loss: None
        """Is given each micro-batch's part of a step's loss."""

    def train(self, resume_from_checkpoint: Any = None, **options: Any) -> Any:
        """Only restores a checkpoint of the last step, from which `Trainer` would take one step more."""
        if isinstance(resume_from_checkpoint, str) and not self.args.load_best_model_at_end:
            state = TrainerState.load_from_json(str(Path(resume_from_checkpoint, TRAINER_STATE_NAME)))
            per_epoch = math.ceil(len(self.get_train_dataloader()) / self.args.gradient_accumulation_steps)
            if state.global_step == _total_steps(self.args, per_epoch):
                self.state = state
                return self.restore(resume_from_checkpoint)
        assert self.objective is not None
        with self.objective.dropout_for_training():
            return super().train(resume_from_checkpoint, **options)

    def restore(self, checkpoint: str) -> None:
        """Gives the model the weights of a checkpoint."""
        if not find_layers(self.model, TrainableLayer):
            self.model.load_state_dict(load_float(checkpoint, type(self.model)).state_dict())
            return
        for file in weight_files(checkpoint):
            self.model.load_state_dict(dict(WeightFiles([file]).items()), strict=False)

    def release(self, files: OffloadFolder | None = None) -> PreTrainedModel:
        """Frees the optimizer's state and returns the model. The trainer cannot be used afterwards."""
        self.accelerator.free_memory()
        del self.optimizer, self.lr_scheduler, self.callback_handler, self.model_wrapped
        return self.model

    def get_train_dataloader(self) -> DataLoader[Batch]:
        args = self.args
        seed = None if args.train_sampling_strategy == "sequential" else data_seed(args)
        batches = Batches(
            self.train_dataset, train_batch_size(self), seed, args.world_size, args.dataloader_drop_last
        )
        steps = math.ceil(len(batches) / args.world_size / args.gradient_accumulation_steps)
        return self._loader(batches, lambda: self.state.global_step // steps)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Batch]:
        batches = Batches(self.eval_dataset, self.args.eval_batch_size, multiple=self.args.world_size)
        self._tokens_per_eval_batch = int(self.eval_dataset.mask.sum()) / len(batches)
        return self._loader(batches, lambda: 0)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_ours = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_ours:
            give_own_rate(optimizer, own_embedding(self.model), self._embedding_rate)
        return optimizer

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        skip_warmup_of_single_step(self.args, num_training_steps)
        return super().create_scheduler(num_training_steps, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.report_loss(float(loss))
        return loss

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        """Trainer takes the mean over batches, which this makes the mean over tokens."""
        return self.summed_loss(model, inputs)[0] / self._tokens_per_eval_batch, None, None

    def _loader(self, batches: Batches, epoch: Callable[[], int]) -> DataLoader[Batch]:
        args = self.args
        loader = DataLoader(
            batches,
            sampler=_EpochSampler(len(batches), epoch),
            collate_fn=itemgetter(0),
            generator=torch.Generator(),  # else seeding the workers would shift dropout in a resumed run
            worker_init_fn=partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
            **{name: getattr(args, f"dataloader_{name}") for name in _LOADER_OPTIONS},
        )
        return self.accelerator.prepare(loader)


class ParallelTrainer:
    """The loop for FSDP and pipelines, since Trainer has no pipeline schedule and resumes FSDP only on GPUs.

    It takes Trainer's arguments, optimizers, schedules and callbacks, so flags and logs mean the same. It
    does not evaluate while it trains.
    """

    def __init__(
        self,
        layout: ProcessLayout,
        model: PreTrainedModel,
        args: TrainingArguments,
        train_dataset: Sequences,
        teacher_head: Head | None = None,
        distill_weight: float = 1.0,
        eval_dataset: Sequences | None = None,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        # Not every build of torch has what these import.
        from hf_qat.training.parallel.checkpoint import ShardedCheckpoints
        from hf_qat.training.parallel.pipeline import Pipeline
        from hf_qat.training.parallel.sharded import Sharded

        if getattr(args, CHECKPOINTING):
            model.gradient_checkpointing_enable(getattr(args, f"{CHECKPOINTING}_kwargs"))
        objective = _objective(model, args, train_dataset, teacher_head, distill_weight)
        batch_size, micro_batches = args.per_device_train_batch_size, args.gradient_accumulation_steps
        positions = batch_size * train_dataset.length, int(train_dataset.sizes.max())
        # The table is still whole here.
        table_rate = _embedding_rate(model, args, train_dataset, layout.replicas, distill_weight)
        self.placement = (
            Sharded(objective)
            if layout.is_sharded
            else Pipeline(objective, layout.stages, micro_batches, *positions)
        )
        self._per_step = micro_batches * self.placement.replicas
        self._batches = Batches(train_dataset, batch_size, data_seed(args), self._per_step)
        self._steps_per_epoch = len(self._batches) // self._per_step
        self._steps = _total_steps(args, self._steps_per_epoch)
        skip_warmup_of_single_step(args, self._steps)

        learned = [each for each in self.placement.parameters.values() if each.requires_grad]
        groups = [
            {"params": [each for each in learned if each.ndim > 1], "weight_decay": args.weight_decay},
            {"params": [each for each in learned if each.ndim <= 1], "weight_decay": 0.0},
        ]
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
        self.optimizer = kind(groups, **options)
        give_own_rate(self.optimizer, own_embedding(model), table_rate)
        warmup = args.get_warmup_steps(self._steps)
        self._scheduler = get_scheduler(
            args.lr_scheduler_type, self.optimizer, warmup, self._steps, args.lr_scheduler_kwargs
        )
        version = model.hf_quantizer.manifest.version if hasattr(model, "hf_quantizer") else 1
        self._checkpoints = ShardedCheckpoints(self.placement, self.optimizer, self._scheduler, version)
        reporters = get_reporting_integration_callbacks(args.report_to)
        progress = PrinterCallback if args.disable_tqdm else ProgressCallback
        all_callbacks = [DefaultFlowCallback, *reporters, *callbacks, progress]
        self._events = CallbackHandler(all_callbacks, model, None, self.optimizer, self._scheduler)
        self.model, self.args, self.state = model, args, TrainerState()
        self.report_loss: Callable[[float], None] = lambda loss: None

    def add_callback(self, callback: TrainerCallback) -> None:
        self._events.add_callback(callback)

    def train(self, resume_from_checkpoint: str | None = None) -> None:
        if resume_from_checkpoint:
            self.restore(resume_from_checkpoint)
        with self.placement.objective.dropout_for_training():
            self._run()

    def restore(self, checkpoint: str) -> None:
        self.state = self._checkpoints.load(Path(checkpoint))

    def release(self, files: OffloadFolder) -> PreTrainedModel:
        """Frees the optimizer's state, and returns a plain model whose blocks are offloaded to `files`."""
        placement = self.placement
        del self.model, self.placement, self.optimizer, self._scheduler, self._checkpoints, self._events
        return placement.release(files)

    def _run(self) -> None:
        args, state, events = self.args, self.state, self._events
        state.compute_steps(args, self._steps)
        state.max_steps, state.num_train_epochs = self._steps, math.ceil(self._steps / self._steps_per_epoch)
        state.is_world_process_zero, state.is_local_process_zero = ranks.is_first(), ranks.is_first()
        self.model.train()
        control, losses = events.on_train_begin(args, state, TrainerControl()), []
        while state.global_step < self._steps:
            control = events.on_step_begin(args, state, control)
            rate = float(self._scheduler.get_last_lr()[0])
            loss, norm = self._update(control)
            losses.append(loss)
            self.report_loss(loss)
            state.global_step += 1
            state.epoch = state.global_step / self._steps_per_epoch
            control = events.on_step_end(args, state, control)
            if state.global_step % self._steps_per_epoch == 0:
                control = events.on_epoch_end(args, state, control)
            if control.should_log:
                logs = {"loss": sum(losses) / len(losses), "grad_norm": norm, "learning_rate": rate}
                state.log_history.append({**logs, "epoch": state.epoch, "step": state.global_step})
                control, losses = events.on_log(args, state, control, {**logs, "epoch": state.epoch}), []
            if control.should_save:
                folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
                self._checkpoints.save(folder, state)
                control = events.on_save(args, state, control)
        events.on_train_end(args, state, control)

    def _micro_batches(self, step: int) -> tuple[list[Batch], int]:
        """This replica's micro-batches for a step, and the number of labelled tokens in all replicas'."""
        replica, replicas, first = self.placement.replica, self.placement.replicas, step * self._per_step
        own = [self._batches[index] for index in range(first + replica, first + self._per_step, replicas)]
        counts = ranks.gathered(sum(int(self.placement.objective.counted(each).sum()) for each in own))
        tokens = sum(counts) * replicas // len(counts)  # the stages of a replica all count the same
        return send_to_device(own, self.args.device), tokens

    def _update(self, control: TrainerControl) -> tuple[float, float]:
        """Takes one optimizer step, and returns the loss and the gradient's norm before clipping."""
        args, state = self.args, self.state
        # With a seed for each step, a resumed run gets the same dropout without a saved RNG state.
        torch.manual_seed(args.seed + state.global_step * ranks.count() + ranks.index())
        batches, tokens = self._micro_batches(state.global_step)
        with computing_in(compute_dtype(args), args.device):
            loss = self.placement.backward(batches, max(1, tokens))
        losses, squares = zip(*ranks.gathered((loss, float(self.placement.squared_norm()))), strict=True)
        norm = math.sqrt(sum(squares))
        if 0 < args.max_grad_norm < norm:
            for parameter in self.placement.parameters.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(args.max_grad_norm / (norm + 1e-6))
        self._events.on_pre_optimizer_step(args, state, control)
        self.optimizer.step()
        self._events.on_optimizer_step(args, state, control)
        self._scheduler.step()
        self.optimizer.zero_grad()
        return sum(losses), norm


AnyTrainer = SequenceTrainer | ParallelTrainer


def trainer_class(layout: ProcessLayout) -> Callable[..., AnyTrainer]:
    """The trainer for this launch. Call it with `SequenceTrainer`'s arguments."""
    return partial(ParallelTrainer, layout) if layout.is_split else SequenceTrainer


def beyond_text(model: PreTrainedModel) -> set[nn.Module]:
    """The modules that text never reaches, such as a vision tower."""
    return {model.get_submodule(name) for name, role in float_roles(model).items() if role == OTHER_MODALITY}


class _EpochSampler(Sampler[int]):
    """The indices of the current epoch in `Batches`, which numbers the batches of all epochs in a row."""

    def __init__(self, size: int, epoch: Callable[[], int]) -> None:
        self._size, self._epoch = size, epoch

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        first = self._epoch() * self._size
        return iter(range(first, first + self._size))


def _total_steps(args: TrainingArguments, steps_per_epoch: int) -> int:
    return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)


def _embedding_rate(
    model: PreTrainedModel, args: TrainingArguments, data: Sequences, replicas: int, distill_weight: float
) -> float | None:
    """The recipe's distillation leaves a float embedding unfrozen only on fresh tokens."""
    if distill_weight < 1:
        return None
    return embedding_rate(model, FreshTokens.of(model, args, len(data.tokens), data.length, replicas).pace)


def _objective(
    model: PreTrainedModel, args: TrainingArguments, data: Sequences, head: Head | None, distill_weight: float
) -> Objective:
    """The loss on text. What text does not reach is frozen: data parallelism would wait for its gradients."""
    for module in beyond_text(model):
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
    usual = max(args.per_device_train_batch_size * data.length, LONG_EXAMPLE)
    beyond = math.inf if getattr(args, CHECKPOINTING) else usual  # the model then recomputes them itself
    return Objective(model, head, distill_weight, args.label_smoothing_factor, beyond)
