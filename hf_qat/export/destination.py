"""An export takes its final name only once it is written and has been read back."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_qat.errors import QATError, first_line
from hf_qat.formats.replacing import move_files


@contextmanager
def draft_of(output: Path) -> Iterator[Path]:
    """A free path on the same disk. The file or folder made there becomes `output` if the block succeeds."""
    nearest = next(folder for folder in output.absolute().parents if folder.exists())
    if not nearest.is_dir():
        raise QATError(f"{nearest} is a file: choose another --output.")
    try:
        place = output if output.is_dir() else nearest
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=place) as scratch:
            draft = Path(scratch, "draft")
            yield draft
            if draft.is_dir():
                output.mkdir(parents=True, exist_ok=True)
                move_files(draft, output)
            else:
                output.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(output)
    except OSError as error:
        raise QATError(
            f"{output} cannot be written ({error.strerror or first_line(error)}): "
            "make room, or choose another --output."
        ) from error
