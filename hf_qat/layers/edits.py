"""Moved: import these from their own modules."""

# ruff: noqa: F401
from hf_qat.integrations.transformers.edits import allow_edits, follow_edits
