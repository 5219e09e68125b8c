"""The output folder of a run. It changes only when there is a finished model to put in it."""

import json
import shutil
from pathlib import Path
from typing import Any

from hf_qat.errors import QATError
from hf_qat.formats.folder import move_model

RECORD_NAME = "run.json"
_WORK_NAME = ".unfinished"


class OutputFolder:
    def __init__(self, path: str, command: dict[str, Any], inputs: list[str], overwrite: bool) -> None:
        """`command` holds the settings that decide the result. Nothing is written yet."""
        self.path, self.command = Path(path), command
        self.work = self.path / _WORK_NAME
        if any(self.path.resolve() == Path(name).resolve() for name in inputs):
            raise QATError(f"The output folder {path} is also an input: choose another --output_dir.")
        nearest = nearest_existing(self.path)
        if not nearest.is_dir():
            raise QATError(f"{nearest} is a file: choose another --output_dir.")
        if not self.path.is_dir() or not any(self.path.iterdir()):
            return
        finished = _command_in(self.path)
        if finished is None and _command_in(self.work) is None:
            raise QATError(
                f"The output folder {path} holds something else: choose a new or empty --output_dir."
            )
        if finished not in (None, command) and not overwrite:
            raise QATError(
                f"{path} holds the result of a run with other settings: choose another --output_dir, "
                "or pass --overwrite_output_dir."
            )

    def open(self) -> None:
        try:
            shutil.rmtree(self.work, ignore_errors=True)
            self.work.mkdir(parents=True)
            self.write_record(self.work)
        except OSError as error:
            raise QATError(f"{self.path} cannot be written ({error.strerror}): choose another.") from error

    def write_record(self, folder: Path, **results: Any) -> None:
        record = json.dumps({"command": self.command, **results}, indent=2)
        (folder / RECORD_NAME).write_text(record + "\n", encoding="utf-8")

    def finish(self, model_folder: Path) -> list[str]:
        """Moves the finished model in. Names the files to publish: not the record, which holds paths."""
        names = [file.name for file in model_folder.iterdir()]
        move_model(model_folder, self.path)
        shutil.rmtree(self.work)
        return [name for name in names if name != RECORD_NAME]


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def _command_in(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / RECORD_NAME).read_text(encoding="utf-8"))["command"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
