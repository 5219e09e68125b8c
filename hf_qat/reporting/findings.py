"""Moved."""  # MOVING

from hf_qat.reporting.table import tasks_text

__all__ = ["tasks_text"]
