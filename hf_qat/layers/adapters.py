"""Moved: import these from their own modules."""

# ruff: noqa: F401
from hf_qat.integrations.peft.lora import InsideLora, inner_model, merged, peft_wrappers
