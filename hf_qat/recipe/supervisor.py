"""Watches the training: it writes checkpoints in good time, and notices when the loss runs away."""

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

    def __init__(
        self, output: OutputFolder, signals: Signals, starting_loss: float, given: Mapping[str, Any]
    ) -> None:
        """`given` are the user's `TrainingArguments`."""
        self._output, self._signals, self._is_timed = output, signals, given.get("save_strategy") != "no"
        self._named, self._limit = given.get("resume_from_checkpoint"), given.get("save_total_limit")
        self._best: str | None = None
        if self._named and output.progress.get("named") != self._named:  # later ones follow from this one
            output.note(named=self._named, checkpoints=[])
        self._remove(set(output.progress.get("orphans", [])) - {step for step, _ in self._checkpoints})
        self._starting_loss = starting_loss
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        self._loss, self._bad_steps = 0.0, 0

    def add_loss(self, loss: float) -> None:
        """The losses of one step add up to this rank's mean."""
        self._loss += loss

    def checkpoint(self, before: float = math.inf) -> str | None:
        """The latest whole one of this run."""
        steps = [step for step, _ in self._checkpoints if step < before]
        folders = [
            self._folder(step) for step in steps if (self._folder(step) / TRAINER_STATE_NAME).is_file()
        ]
        return str(folders[-1]) if folders else self._named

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
        if not math.isfinite(loss) or self._bad_steps == _STEPS_OF_DIVERGENCE:
            raise Diverged(state.global_step - self._bad_steps + 1, loss)
        self._is_wanted = control.should_save
        control.should_save |= bool(self._stop) or any(are_due)
        if control.should_save:  # should it be cut short
            self._output.note(orphans=[state.global_step])

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        self._is_wanted |= args.save_strategy == "epoch"

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        earlier, self._best = (
            [c for c in self._checkpoints if c[0] < state.global_step],
            state.best_model_checkpoint,
        )
        self._output.note(checkpoints=[*earlier, [state.global_step, self._is_wanted]], orphans=[])
        self.remove_unwanted(keep=2)  # the newer may turn out to be past the point where the loss ran away
        now = time.monotonic()
        self._due = now + max(_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVING * (now - self._now))
        if self._stop:
            raise Stopped(self._stop)

    def remove_unwanted(self, keep: int = 0) -> None:
        """Trainer's own rotation would remove the last checkpoint before the new one is on record."""
        timed, wanted = ([step for step, kind in self._checkpoints if kind == flag] for flag in (False, True))
        self._remove([*timed[: max(0, len(timed) - keep)], *(wanted[: -self._limit] if self._limit else [])])

    @property
    def _checkpoints(self) -> list[list[Any]]:
        """The step of each, and whether the user asked for it."""
        return self._output.progress.get("checkpoints", [])

    def _remove(self, steps: Iterable[int]) -> None:
        spared = {Path(name).resolve() for name in (self._named, self._best) if name}
        for folder in map(self._folder, steps) if ranks.is_first() else ():
            if folder.resolve() not in spared:
                shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, step: int) -> Path:
        return self._output.path / f"{PREFIX_CHECKPOINT_DIR}-{step}"


@contextmanager
def writing_checkpoints(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError of its zip writer.
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if not (is_full or "inline_container" in str(error)):
            raise
        raise QATError(
            f"A checkpoint cannot be written to {folder}: make room, and run the same command to go on."
        ) from error
