"""Watches the training: it writes checkpoints in good time, and notices when the loss runs away."""

import math
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_qat import ranks
from hf_qat.recipe.output import OutputFolder
from hf_qat.recipe.stopping import Signals, Stopped

_SECONDS_BETWEEN_CHECKPOINTS = 300
_TRAINING_PER_SAVING = 20
_STEPS_OF_DIVERGENCE = 5


class Diverged(Exception):
    def __init__(self, step: int, loss: float) -> None:
        self.step, self.loss = step, loss


class Supervisor(TrainerCallback):
    """Checkpoints that only it asked for go when newer ones come, and when the run ends."""

    def __init__(self, output: OutputFolder, signals: Signals, starting_loss: float, is_timed: bool) -> None:
        self._output, self._signals, self._is_timed = output, signals, is_timed
        self._ceiling = max(2 * starting_loss, starting_loss + 0.5)
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        self._loss, self._bad_steps = 0.0, 0

    def add_loss(self, loss: float) -> None:
        """The losses of one step add up to this rank's mean."""
        self._loss += loss

    def checkpoint(self, before: float = math.inf) -> str | None:
        """The latest whole one of this run."""
        steps = [step for step, _ in self._output.progress.get("checkpoints", []) if step < before]
        folders = [
            self._folder(step) for step in steps if (self._folder(step) / "trainer_state.json").is_file()
        ]
        return str(folders[-1]) if folders else None

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        self._now = time.monotonic()
        own = (self._loss, self._signals.pending, self._is_timed and self._now > self._due)
        losses, signals, are_due = zip(*ranks.gathered(own), strict=True)
        loss, self._loss, self._stop = sum(losses) / len(losses), 0.0, max(signals)
        self._bad_steps = 0 if loss <= self._ceiling else self._bad_steps + 1
        if not math.isfinite(loss) or self._bad_steps == _STEPS_OF_DIVERGENCE:
            raise Diverged(state.global_step - self._bad_steps + 1, loss)
        self._is_wanted = control.should_save
        control.should_save |= bool(self._stop) or any(are_due)

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        self._is_wanted |= args.save_strategy == "epoch"

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        earlier = [
            each for each in self._output.progress.get("checkpoints", []) if each[0] < state.global_step
        ]
        self._output.note(checkpoints=[*earlier, [state.global_step, self._is_wanted]])
        self.remove_unwanted(keep=2)  # the newer may turn out to be past the point where the loss ran away
        now = time.monotonic()
        self._due = now + max(_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVING * (now - self._now))
        if self._stop:
            raise Stopped(self._stop)

    def remove_unwanted(self, keep: int = 0) -> None:
        steps = [step for step, is_wanted in self._output.progress.get("checkpoints", []) if not is_wanted]
        for step in steps[: max(0, len(steps) - keep)] if ranks.is_first() else ():
            shutil.rmtree(self._folder(step), ignore_errors=True)

    def _folder(self, step: int) -> Path:
        return self._output.path / f"{PREFIX_CHECKPOINT_DIR}-{step}"
