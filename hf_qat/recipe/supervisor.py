"""Watches over training: it keeps the checkpoints, and stops on a signal or a runaway loss."""

import errno
import math
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.integrations.signals import Signals, Stopped
from hf_qat.recipe.output import OutputFolder
from hf_qat.recipe.preflight import FRESH_TOKENS
from hf_qat.training.sequence_trainer import AnyTrainer

_SECONDS_BETWEEN_CHECKPOINTS = 300
_TRAINING_PER_SAVING = 20
_STEPS_OF_DIVERGENCE = 5
_OPENING_STEPS, _OPENING_SHARE = 100, 0.1
"""Adam's first updates move every weight at the full rate, and at 2 bits can double the loss for a while."""


class Diverged(Exception):
    """The training loss has left its bounds, first at `step`."""

    def __init__(self, step: int, loss: float) -> None:
        self.step, self.loss = step, loss


class Supervisor(TrainerCallback):
    """Writes a checkpoint every few minutes and on a signal, and raises `Diverged` if the loss runs away.

    Checkpoints that the user did not ask for are removed when newer ones come, and when the run ends.
    """

    def __init__(self, output: OutputFolder, given: Mapping[str, Any], starting_loss: float = 0) -> None:
        """`given` are the user's `TrainingArguments`, and `starting_loss` is the model's on held-out data."""
        self._output, self._is_timed = output, given.get("save_strategy") != "no"
        self._named, self._limit = given.get("resume_from_checkpoint"), given.get("save_total_limit")
        self._best: str | None = None
        if self._named and output.progress.get("named") != self._named:  # later ones follow from this one
            output.note(named=self._named, checkpoints=[])
        self._remove(set(output.progress.get("orphans", [])) - {step for step, _ in self._checkpoints})
        self._starting_loss = starting_loss
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        self._loss, self._bad_steps = 0.0, 0

    @contextmanager
    def watching(self, trainer: AnyTrainer, signals: Signals) -> Iterator[None]:
        """Encloses `trainer.train`. A signal then stops it after the step, and a full disk is one line."""
        self._signals, trainer.report_loss = signals, self._add_loss
        trainer.add_callback(self)
        try:
            with signals.deferred():
                yield
        except (OSError, RuntimeError) as error:
            # torch.save reports a failed write as a RuntimeError of its zip writer.
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            if not (is_full or "inline_container" in str(error)):
                raise
            raise QATError(
                f"A checkpoint cannot be written to {self._output.path}: make room, and run the same command "
                "to go on."
            ) from error

    def checkpoint(self, before: float = math.inf) -> str | None:
        """This run's latest whole checkpoint before a step, or else the one that the user named."""
        steps = [step for step, _ in self._checkpoints if step < before]
        folders = [
            self._folder(step) for step in steps if (self._folder(step) / TRAINER_STATE_NAME).is_file()
        ]
        return str(folders[-1]) if folders else self._named

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        if self._output.progress.get("set_aside"):
            state.stateful_callbacks[FRESH_TOKENS] = {}

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        self._now = time.monotonic()
        own = (self._loss, self._signals.pending, self._is_timed and self._now > self._due)
        losses, signals, are_due = zip(*ranks.gathered(own), strict=True)
        loss, self._loss, self._stop = sum(losses) / len(losses), 0.0, max(signals)
        # The held-out loss may count other tokens than training does.
        start = max(self._starting_loss, self._output.once("first_loss", lambda: loss))
        self._bad_steps = 0 if loss <= max(2 * start, start + 0.5) else self._bad_steps + 1
        has_settled = state.global_step >= min(_OPENING_STEPS, _OPENING_SHARE * state.max_steps)
        if not math.isfinite(loss) or (has_settled and self._bad_steps >= _STEPS_OF_DIVERGENCE):
            raise Diverged(state.global_step - self._bad_steps + 1, loss)
        self._is_wanted = control.should_save
        control.should_save |= bool(self._stop) or any(are_due)
        if control.should_save:  # so that a checkpoint which is cut short gets removed
            self._output.note(orphans=[state.global_step])

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        self._is_wanted |= args.save_strategy == "epoch"

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        ranks.wait()  # each rank writes its own random state, and Trainer waits for none of them
        self._best = state.best_model_checkpoint
        earlier = [each for each in self._checkpoints if each[0] < state.global_step]
        self._output.note(checkpoints=[*earlier, [state.global_step, self._is_wanted]], orphans=[])
        self.remove_checkpoints(keep=2)  # the newer may turn out to be past the point where the loss ran away
        now = time.monotonic()
        self._due = now + max(_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVING * (now - self._now))
        if self._stop:
            raise Stopped(self._stop)

    def remove_checkpoints(self, keep: int = 0) -> None:
        """Removes all but `keep` timed checkpoints, and the user's beyond `--save_total_limit`.

        Trainer's own rotation would remove the last checkpoint before the new one is on record.
        """
        timed, wanted = ([step for step, kind in self._checkpoints if kind == flag] for flag in (False, True))
        self._remove([*timed[: max(0, len(timed) - keep)], *(wanted[: -self._limit] if self._limit else [])])

    def _add_loss(self, loss: float) -> None:
        """The losses of one step's micro-batches add up to this rank's mean."""
        self._loss += loss

    @property
    def _checkpoints(self) -> list[list[Any]]:
        """The step of each checkpoint, and whether the user asked for it."""
        return self._output.progress.get("checkpoints", [])

    def _remove(self, steps: Iterable[int]) -> None:
        spared = {Path(name).resolve() for name in (self._named, self._best) if name}
        for folder in map(self._folder, steps) if ranks.is_first() else ():
            if folder.resolve() not in spared:
                shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, step: int) -> Path:
        return self._output.path / f"{PREFIX_CHECKPOINT_DIR}-{step}"
