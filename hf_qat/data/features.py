"""Moved."""  # MOVING

from hf_qat.data.teacher_cache import HiddenStateReader as FeatureReader

__all__ = ["FeatureReader"]
