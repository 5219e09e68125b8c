"""Being replaced by `weight_files`."""

from pathlib import Path

from hf_qat.formats import weight_files
from hf_qat.formats.weight_files import WeightFiles, require_readable

__all__ = ["require_finite", "require_readable"]


def require_finite(files: list[Path]) -> None:
    for file in files:
        weight_files.require_finite(WeightFiles([file]).items(), str(file))
