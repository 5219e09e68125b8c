"""Moved."""  # MOVING

from hf_qat.data.pool import SequencePlan as RowPlan

__all__ = ["RowPlan"]
