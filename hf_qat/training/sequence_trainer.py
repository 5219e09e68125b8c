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
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import seed_worker

from hf_qat.data.batching import LONG_EXAMPLE, Batch, Batches
from hf_qat.data.sequences import Sequences
from hf_qat.integrations.private_names import train_batch_size
from hf_qat.integrations.transformers.load import load_float
from hf_qat.layers.base import find_layers
from hf_qat.layers.head import Head
from hf_qat.layers.roles import OTHER_MODALITY, float_roles
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.serialization.folder import weight_files
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.training.arguments import CHECKPOINTING, data_seed, skip_warmup_of_single_step
from hf_qat.training.objective import Objective
from hf_qat.training.parallel.layout import ProcessLayout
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
        self.report_loss: Callable[[float], None] = lambda loss: None
        """Is given each micro-batch's part of a step's loss."""

    def train(self, resume_from_checkpoint: Any = None, **options: Any) -> Any:
        """Only restores a checkpoint of the last step, from which `Trainer` would take one step more."""
        if isinstance(resume_from_checkpoint, str) and not self.args.load_best_model_at_end:
            state = TrainerState.load_from_json(str(Path(resume_from_checkpoint, TRAINER_STATE_NAME)))
            if state.global_step == (self.args.max_steps if self.args.max_steps > 0 else self._steps()):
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

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        skip_warmup_of_single_step(self.args, num_training_steps)
        return super().create_scheduler(num_training_steps, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.ddp_handler.gradient_as_bucket_view = True  # spares a copy of all gradients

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

    def _steps(self) -> int:
        per_epoch = math.ceil(len(self.get_train_dataloader()) / self.args.gradient_accumulation_steps)
        return math.ceil(self.args.num_train_epochs * per_epoch)


class ParallelTrainer(TrainerCallback):
    """`SequenceTrainer`'s interface over `ParallelLoop`, which does not evaluate while it trains."""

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
        from hf_qat.training.parallel.loop import ParallelLoop
        from hf_qat.training.parallel.pipeline import Pipeline
        from hf_qat.training.parallel.sharded import Sharded

        if getattr(args, CHECKPOINTING):
            model.gradient_checkpointing_enable(getattr(args, f"{CHECKPOINTING}_kwargs"))
        objective = _objective(model, args, train_dataset, teacher_head, distill_weight)
        positions = args.per_device_train_batch_size * train_dataset.length, int(train_dataset.sizes.max())
        placement = (
            Sharded(objective)
            if layout.is_sharded
            else Pipeline(objective, layout.stages, args.gradient_accumulation_steps, *positions)
        )
        self._make_loop = partial(ParallelLoop, model, placement, args, train_dataset)
        self._callbacks = [self, *callbacks]
        self.report_loss: Callable[[float], None] = lambda loss: None

    @property
    def state(self) -> TrainerState:
        return self.loop.state

    def add_callback(self, callback: TrainerCallback) -> None:
        self._callbacks.append(callback)

    def train(self, resume_from_checkpoint: str | None = None) -> None:
        self.loop = self._make_loop(self._callbacks)
        self.loop.train(resume_from_checkpoint)

    def restore(self, checkpoint: str) -> None:
        self.loop.restore(checkpoint)

    def release(self, files: OffloadFolder) -> PreTrainedModel:
        """Frees the optimizer's state, and returns a plain model whose blocks are offloaded to `files`."""
        placement = self.loop.placement
        del self.loop, self._make_loop, self._callbacks
        return placement.release(files)

    def on_step_end(self, *args: Any, **context: Any) -> None:
        self.report_loss(self.loop.loss)


def trainer_class(layout: ProcessLayout) -> Callable[..., SequenceTrainer | ParallelTrainer]:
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
