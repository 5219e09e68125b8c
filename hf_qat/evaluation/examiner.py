"""Moved."""  # MOVING

from hf_qat.evaluation.evidence import Examiner

__all__ = ["Examiner"]
