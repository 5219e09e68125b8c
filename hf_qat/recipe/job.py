"""`Job`, the front of the recipe for scripts, and `as_command`, which turns its errors into exit statuses."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

import datasets
from accelerate.utils.memory import should_reduce_batch_size
from transformers import PreTrainedModel, set_seed
from transformers.utils import logging as transformers_logging

from hf_qat.calibration.calibrate import calibrate
from hf_qat.data.batching import Batch
from hf_qat.data.sequences import Sequences
from hf_qat.errors import GateMissed, QATError
from hf_qat.integrations.signals import Signals, Stopped
from hf_qat.kernels.device import limiting_memory
from hf_qat.layers.head import Head
from hf_qat.recipe import delivery, training
from hf_qat.recipe.preflight import open_output, preflight
from hf_qat.recipe.selection import Selection
from hf_qat.recipe.settings import Settings
from hf_qat.reporting.run import Run
from hf_qat.serialization.hub import Upload
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.sequence_trainer import AnyTrainer, trainer_class

_OUT_OF_MEMORY = (
    "error: The device ran out of memory: lower --per_device_train_batch_size, add --gradient_checkpointing "
    "or use --train_mode lora (see `hf-qat plan`). The first two keep the calibration, and "
    "--resume_from_checkpoint goes on from a checkpoint."
)


class Job:
    """A run of the recipe, step by step. A step that an earlier run of the command finished is skipped.

    Making a job checks the flags, the models and the data, and entering it locks the output folder.
    `recipes/int4.py` shows the steps in full. `script` is the command that the model card names.
    """

    is_float = False

    def __init__(self, settings: Settings, script: str = "hf-qat train") -> None:
        self.context = preflight(settings, self.is_float)
        self.settings, self.arguments = self.context.settings, self.context.arguments
        self.layout = self.context.layout
        self._script, self._signals = script, Signals()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.enter_context(self._signals.handled())
            cleanup.enter_context(limiting_memory(self.arguments.device, self.settings.options.memory_limit))
            cleanup.callback(self.context.output.close)
            self._record = open_output(self.context)
            self._cleanup = cleanup.pop_all()
        set_seed(self.arguments.seed)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @property
    def is_finished(self) -> bool:
        """Whether the output folder held this run's result already. Only `finish` is then left to call."""
        return self._record is not None

    def run(self) -> None:
        """Takes all the steps."""
        if not self.is_finished:
            training_data, held_out = self.prepare_data()
            model = self.load_model()
            self.calibrate(model, training_data)
            self.train(model, training_data, held_out)
        self.finish()

    def prepare_data(self) -> tuple[Sequences, Sequences]:
        """Runs the teacher, and returns the training and the held-out sequences with its outputs."""
        self._selection = Selection(self.context)
        self._selection.start()
        if self.settings.options.compare_float:  # now, while no other model is in memory
            training.compare_with_float(self.context, self._selection, self._signals)
        return self._selection.training, self._selection.held_out

    def load_model(self, from_pretrained: Callable[..., Any] | None = None) -> PreTrainedModel:
        """Loads the model to train, with `from_pretrained(model_class, path, **options)` if that is given."""
        return training.load_model(self.context, self._selection, from_pretrained)

    def calibrate(self, model: PreTrainedModel, data: Sequences, **options: Any) -> None:
        """Calibrates `model`, which becomes a candidate. `options` go to `hf_qat.calibrate`."""
        if self.begin_calibration(model):
            with self.calibrating(model, data) as (batches, defaults):
                calibrate(model, batches, **defaults | options)

    def train(
        self, model: PreTrainedModel, data: Sequences, held_out: Sequences, callbacks: Sequence[Any] = ()
    ) -> None:
        """Trains `model`, which becomes a candidate. `callbacks` are added to the trainer's."""
        if self.begin_training(model):
            trainer = trainer_class(self.layout)(
                model,
                self.arguments,
                train_dataset=data,
                eval_dataset=held_out,
                teacher_head=self.teacher_head(),
                distill_weight=self.settings.options.distill_weight,
                callbacks=[*([] if self.is_float else [self.quantizer_plugin()]), *callbacks],
            )
            with self.supervising(trainer) as checkpoint:
                trainer.train(resume_from_checkpoint=checkpoint)

    def finish(self) -> None:
        """Moves the best candidate into the output folder, prints the results, checks gates and uploads."""
        context, record = self.context, self._record
        run = Run.from_dict(record) if record else delivery.summarize(context, self._selection, self._script)
        delivery.deliver(context, run, record)
        if context.repository is not None:
            self._cleanup.close()  # so that an interrupted upload prints the command that retries it
            context.repository.upload(Upload(context.output.path, written=context.model.source.side_files))
            print(f"Pushed to {context.repository.name}")

    # The parts of `calibrate` and `train`, for scripts that spell those out. See `recipe.training`.

    def begin_calibration(self, model: PreTrainedModel) -> bool:
        return training.begin_calibration(self.context, self._selection, model)

    def calibrating(
        self, model: PreTrainedModel, data: Sequences
    ) -> AbstractContextManager[tuple[list[Batch], dict[str, Any]]]:
        return training.calibrating(self.context, self._selection, model, data)

    def begin_training(self, model: PreTrainedModel) -> bool:
        return training.begin_training(self.context, self._selection, model)

    def teacher_head(self) -> Head | None:
        return self._selection.teacher_head()

    def quantizer_plugin(self) -> QuantizerPlugin:
        return training.quantizer_plugin(self.context)

    def supervising(self, trainer: AnyTrainer) -> AbstractContextManager[str | None]:
        return training.supervising(self.context, self._selection, trainer, self._signals)


class BaselineJob(Job):
    """A fine-tune in float. Its result is the input and the teacher of the quantized phases."""

    is_float = True

    def __init__(self, settings: Settings, script: str = "recipes/baseline.py") -> None:
        super().__init__(settings, script)


@contextmanager
def as_command() -> Iterator[None]:
    """Ends the process with one line on bad input, a signal or a lack of memory. It hides library bars."""
    transformers_logging.disable_progress_bar()
    datasets.disable_progress_bars()
    try:
        yield
    except QATError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(3 if isinstance(error, GateMissed) else 2) from None
    except Stopped as stop:
        print("Stopped: run the same command to go on from here.", file=sys.stderr)
        raise SystemExit(128 + stop.number) from None
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or should_reduce_batch_size(error)):
            raise
        print(_OUT_OF_MEMORY, file=sys.stderr)
        raise SystemExit(1) from None
