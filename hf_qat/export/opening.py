"""Moved: import these from `base` and `run`."""

from hf_qat.export.base import Export
from hf_qat.export.run import open_export

__all__ = ["Export", "open_export"]
