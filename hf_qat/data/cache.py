"""Moved."""  # MOVING

from hf_qat.data.sequences import TEACHER_HIDDEN_STATES as TEACHER_FEATURES
from hf_qat.data.sequences import Sequences as Rows
from hf_qat.data.teacher_cache import weights_digest
from hf_qat.data.teacher_cache import with_teacher_outputs as cached_rows
from hf_qat.formats.cache_folder import cache_root

__all__ = ["TEACHER_FEATURES", "Rows", "cache_root", "cached_rows", "weights_digest"]
