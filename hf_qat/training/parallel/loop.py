"""The loop for FSDP and pipelines, since Trainer has no pipeline schedule and resumes FSDP only on GPUs."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import (
    CallbackHandler,
    DefaultFlowCallback,
    PrinterCallback,
    ProgressCallback,
    TrainerControl,
    TrainerState,
)
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_qat import ranks
from hf_qat.data.batching import Batch, Batches
from hf_qat.data.sequences import Sequences
from hf_qat.kernels.device import computing_in
from hf_qat.training.arguments import compute_dtype, data_seed, skip_warmup_of_single_step
from hf_qat.training.parallel.checkpoint import ShardedCheckpoints
from hf_qat.training.parallel.placement import Placement, local


class ParallelLoop:
    """Takes Trainer's arguments, optimizers, schedules and callbacks, so flags and logs mean the same."""

    def __init__(
        self,
        model: PreTrainedModel,
        placement: Placement,
        args: TrainingArguments,
        sequences: Sequences,
        callbacks: Sequence[TrainerCallback],
    ) -> None:
        self.model, self.placement, self.args = model, placement, args
        self._per_step = args.gradient_accumulation_steps * placement.replicas
        self._batches = Batches(sequences, args.per_device_train_batch_size, data_seed(args), self._per_step)
        self._steps_per_epoch = len(self._batches) // self._per_step
        in_epochs = math.ceil(args.num_train_epochs * self._steps_per_epoch)
        self._steps = args.max_steps if args.max_steps > 0 else in_epochs
        skip_warmup_of_single_step(args, self._steps)

        learned = [each for each in placement.parameters.values() if each.requires_grad]
        groups = [
            {"params": [each for each in learned if each.ndim > 1], "weight_decay": args.weight_decay},
            {"params": [each for each in learned if each.ndim <= 1], "weight_decay": 0.0},
        ]
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
        self.optimizer = kind(groups, **options)
        self._scheduler = get_scheduler(
            args.lr_scheduler_type,
            self.optimizer,
            args.get_warmup_steps(self._steps),
            self._steps,
            args.lr_scheduler_kwargs,
        )
        self._checkpoints = ShardedCheckpoints(placement, self.optimizer, self._scheduler)
        reporters = get_reporting_integration_callbacks(args.report_to)
        progress = PrinterCallback if args.disable_tqdm else ProgressCallback
        all_callbacks = [DefaultFlowCallback, *reporters, *callbacks, progress]
        self._events = CallbackHandler(all_callbacks, model, None, self.optimizer, self._scheduler)
        self.state, self.loss = TrainerState(), math.nan

    def restore(self, checkpoint: str) -> None:
        self.state = self._checkpoints.load(Path(checkpoint))

    def train(self, resume_from_checkpoint: str | None = None) -> None:
        if resume_from_checkpoint:
            self.restore(resume_from_checkpoint)
        with self.placement.objective.dropout_for_training():
            self._run()

    def _run(self) -> None:
        args, state, events = self.args, self.state, self._events
        state.compute_steps(args, self._steps)
        state.max_steps, state.num_train_epochs = self._steps, math.ceil(self._steps / self._steps_per_epoch)
        state.is_world_process_zero, state.is_local_process_zero = ranks.is_first(), ranks.is_first()
        self.model.train()
        control, losses = events.on_train_begin(args, state, TrainerControl()), []
        while state.global_step < self._steps:
            control = events.on_step_begin(args, state, control)
            rate, norm = float(self._scheduler.get_last_lr()[0]), self._update(control)
            losses.append(self.loss)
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
        return [{name: part.to(self.args.device) for name, part in each.items()} for each in own], tokens

    def _update(self, control: TrainerControl) -> float:
        """Takes one optimizer step, and returns the gradient norm before clipping."""
        args, state = self.args, self.state
        # With a seed for each step, a resumed run gets the same dropout without a saved RNG state.
        torch.manual_seed(args.seed + state.global_step * ranks.count() + ranks.index())
        batches, tokens = self._micro_batches(state.global_step)
        with computing_in(compute_dtype(args), args.device):
            loss = self.placement.backward(batches, max(1, tokens))
        losses, squares = zip(*ranks.gathered((loss, float(self.placement.squared_norm()))), strict=True)
        self.loss, norm = sum(losses), math.sqrt(sum(squares))
        if 0 < args.max_grad_norm < norm:
            for parameter in self.placement.parameters.values():
                if parameter.grad is not None:
                    local(parameter.grad).mul_(args.max_grad_norm / (norm + 1e-6))
        self._events.on_pre_optimizer_step(args, state, control)
        self.optimizer.step()
        self._events.on_optimizer_step(args, state, control)
        self._scheduler.step()
        self.optimizer.zero_grad()
        return norm
