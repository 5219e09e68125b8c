"""Moved: import these from their own modules."""

# ruff: noqa: F401
from hf_qat.integrations.transformers.call_stack import running_handler, running_trainer
