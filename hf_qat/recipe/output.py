"""A run's output folder: its lock, the progress from which it resumes, and its model once it has finished.

Progress lies in `.unfinished/`, and the record of a finished run beside its model. Both are named `run.json`.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.log import logger
from hf_qat.reporting.run import Run
from hf_qat.serialization.atomic import (
    atomic_file,
    atomic_folder,
    link_or_copy,
    nearest_existing,
    remove_drafts,
    writing_to,
)
from hf_qat.serialization.folder import read_json, read_manifest, remembered_digest, weight_files
from hf_qat.serialization.redaction import Redactor

Value = TypeVar("Value")
RECORD_NAME = "run.json"
_WORK_NAME = ".unfinished"
_LOCK_NAME = ".lock"


@dataclass(frozen=True)
class Identity:
    """Digests of what a run depends on, by which it knows its own earlier work."""

    inputs: str
    """The settings, the models, the data and the scored text. A finished run with these is not repeated."""
    calibration: str
    """All that bears on the candidates before training."""
    training: str
    """The machine and the memory settings, on which a checkpoint depends."""


class OutputFolder:
    """Every rank makes the same calls, and the first one does the writing."""

    def __init__(self, path: str, command: dict[str, Any], inputs: list[str], overwrite: bool) -> None:
        """`command` holds the settings that decide the result. Nothing is written yet."""
        self.path, self._command = Path(path), json.loads(json.dumps(command))
        self.work = self.path / _WORK_NAME
        self._lock = FileLock(self.path / _LOCK_NAME, timeout=0)
        self._overwrite = overwrite
        self._records = ranks.first_does(lambda: self._look(inputs))
        self.progress: dict[str, Any] = {}

    def begun(self, machine: str) -> dict[str, Any] | None:
        """The progress of the same command on a machine like this one, if it has not finished."""
        unfinished = self._records[0]
        return unfinished if unfinished and unfinished.get("machine") == machine else None

    def earlier(self, key: str, machine: str) -> Any:
        """What the same command chose before: on a machine like this one, or in a run that finished."""
        record = self.begun(machine) or self._records[1]
        return record and record.get(key)

    def open(self, identity: Identity, **chosen: Any) -> dict[str, Any] | None:
        """Takes up the progress of the same run. Returns its record instead if it has finished."""
        self.progress, finished = ranks.first_does(lambda: self._open(identity, chosen))
        if not all(ranks.gathered(finished is not None or self.work.is_dir())):
            raise QATError(f"Not every process sees {self.path}: choose an --output_dir on a shared disk.")
        return finished

    def close(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            with suppress(OSError):
                (self.path / _LOCK_NAME).unlink()

    def note(self, **progress: Any) -> None:
        """Adds these values to the progress on disk."""
        self.progress |= progress
        ranks.first_does(lambda: _write(self.work, self.progress))

    def once(self, key: str, make: Callable[[], Value]) -> Value:
        """Makes and notes a value that JSON can hold, unless an earlier run of the command has noted it."""
        if key not in self.progress:
            self.note(**{key: make()})
        return self.progress[key]

    def finish(self, model_folder: Path, results: dict[str, Any]) -> dict[str, Any]:
        """Moves the model in, on the first rank alone. Until its record is written, the run can resume."""
        files = sorted(file.name for file in model_folder.iterdir() if not file.name.startswith("."))
        kept = {key: self.progress[key] for key in ("command", "identity", "setup", "tokens")}
        kept["device_memory"] = self.progress.get("device_memory")
        weights = remembered_digest(weight_files(model_folder))
        record = {**kept, **results, "files": files, "weights": weights}
        with atomic_folder(self.path, "--output_dir", outdated=[RECORD_NAME]) as draft:
            shutil.copytree(model_folder, draft, copy_function=link_or_copy, dirs_exist_ok=True)
        _write(self.path, record)
        shutil.rmtree(self.work, ignore_errors=True)
        return record

    def amend(self, record: dict[str, Any]) -> None:
        """Replaces the record of a finished run, on the first rank alone."""
        _write(self.path, record)

    def _look(self, inputs: list[str]) -> list[dict[str, Any] | None]:
        """Refuses a folder that cannot be used, and returns this command's progress and finished record."""
        path = self.path
        if any(path.resolve() == Path(name).resolve() for name in inputs):
            raise QATError(f"The output folder {path} is also an input: choose another --output_dir.")
        if not (nearest := nearest_existing(path)).is_dir():
            raise QATError(f"{nearest} is a file: choose another --output_dir.")
        records = unfinished, finished = [_read(self.work), _read(path)]
        names = {file.name for file in path.iterdir()} if path.is_dir() else set()
        if not (unfinished or finished) and names - {_WORK_NAME, _LOCK_NAME}:
            raise QATError(
                f"The output folder {path} holds something else: choose a new or empty --output_dir."
            )
        if finished and finished["command"] != self._command and not self._overwrite:
            raise QATError(
                f"{path} holds the result of a run with other settings: choose another --output_dir, "
                "or pass --overwrite_output_dir."
            )
        return [record if record and record["command"] == self._command else None for record in records]

    def _open(
        self, identity: Identity, chosen: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise QATError(
                    f"Another run is writing to {self.path}: wait for it, or choose another --output_dir."
                ) from None
            remove_drafts(self.path)
            earlier, finished = _read(self.work) or {}, _read(self.path)
            is_done = finished is not None and finished.get("identity", {}).get("inputs") == identity.inputs
            if finished and is_done and _is_saved_over(finished, self.path):
                if not self._overwrite:
                    raise QATError(
                        f"The weights in {self.path} have been replaced since this run made them: choose "
                        "another --output_dir, or pass --overwrite_output_dir."
                    )
            elif finished and is_done and self._is_whole(finished):
                if earlier.get("command") in (None, self._command):
                    shutil.rmtree(self.work, ignore_errors=True)
                return {}, finished
            if finished and not (is_done or self._overwrite):
                is_older = "digest" not in finished  # the first release kept none of what it scored
                or_older = ", or of an earlier release that read the data otherwise" * is_older
                raise QATError(
                    f"{self.path} holds the result of a run with another model, other data or another "
                    f"--eval_file{or_older}: choose another --output_dir, or pass --overwrite_output_dir. "
                    "`hf-qat eval` scores that result on any text."
                )
            if self._is_same_run(earlier, identity):
                logger.info("Going on with the unfinished run in %s.", self.path)
                return {**earlier, "identity": asdict(identity)}, None
            progress = {"command": self._command, "identity": asdict(identity), **chosen}
            progress |= self._salvage(earlier, identity)
            _write(self.work, progress)
        return progress, None

    def _is_same_run(self, earlier: dict[str, Any], identity: Identity) -> bool:
        """Whether the `earlier` progress is this run's. Only the files that it reports on may differ."""
        same = {
            key for key, digest in asdict(identity).items() if earlier.get("identity", {}).get(key) == digest
        }
        return {"inputs", "training"} <= same or (
            {"calibration", "training"} <= same and earlier["command"] == self._command
        )

    def _salvage(self, earlier: dict[str, Any], identity: Identity) -> dict[str, Any]:
        """What can be kept of another unfinished run. The rest is removed."""
        timed = [step for step, is_wanted in earlier.get("checkpoints", []) if not is_wanted]
        orphans = {"orphans": [*earlier.get("orphans", []), *timed]}
        stages = earlier.get("stages", {})
        if earlier.get("identity", {}).get("calibration") == identity.calibration and "trained" not in stages:
            logger.info("Only the training has changed, so the calibration is kept.")
            return orphans | {
                key: earlier[key] for key in ("stages", "samples", "overrides", "scored") if key in earlier
            }
        if (self.work / "calibrated").exists() and not self._overwrite:
            if "scored" not in earlier:  # which the first release did not note
                raise QATError(
                    f"{self.path} holds an unfinished run of an earlier release, which had other inputs or "
                    "read them otherwise: give its last checkpoint as --resume_from_checkpoint with another "
                    "--output_dir, or pass --overwrite_output_dir."
                )
            raise QATError(
                f"{self.path} holds an unfinished run with other settings, inputs or devices: repeat it, "
                "choose another --output_dir, or pass --overwrite_output_dir."
            )
        # The record is replaced and never removed: it is what marks the folder as ours.
        self.work.mkdir(exist_ok=True)
        _write(self.work, {"command": self._command, **orphans})
        for file in self.work.iterdir():
            if file.name != RECORD_NAME:
                shutil.rmtree(file) if file.is_dir() else file.unlink()
        return orphans

    def _is_whole(self, record: dict[str, Any]) -> bool:
        """Whether a finished run's files are all there, but for the card and the report, which may go."""
        return all(
            (self.path / name).exists() for name in record["files"] if not name.endswith((".md", ".html"))
        )


def recorded_run(folder: Path) -> Run | None:
    """The finished run that made the model in `folder`. A checkpoint, a copy or a download has none."""
    if not (folder / RECORD_NAME).exists():
        return None
    run = Run.from_dict(record := read_json(folder / RECORD_NAME))
    return None if _is_saved_over(record, folder) else run


def _is_saved_over(record: Mapping[str, Any], folder: Path) -> bool:
    """Whether the folder of a finished run now holds other weights than those that its record describes."""
    try:
        files, manifest = weight_files(folder), read_manifest(folder)
    except QATError:  # some of the model's files are gone, which makes it no other model
        return False
    if "weights" not in record:  # the first release kept no digest
        return manifest is not None and "recipe" not in manifest.settings
    return bool(files) and remembered_digest(files) != record["weights"]


def _read(folder: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((folder / RECORD_NAME).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    if not (isinstance(record, dict) and isinstance(record.get("command"), dict)):
        return None
    return {**record, "command": Redactor(record["command"]).settings}  # the first release kept paths


def _write(folder: Path, record: dict[str, Any]) -> None:
    with atomic_file(folder / RECORD_NAME, "--output_dir") as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
