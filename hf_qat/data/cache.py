"""Moved."""  # MOVING

from hf_qat.data.sequences import Sequences as Rows
from hf_qat.formats.cache_folder import cache_root

__all__ = ["Rows", "cache_root"]
