"""Moved: import these from their own modules."""

# ruff: noqa: F401
from hf_qat.integrations.peft.float_adapters import ADAPTED, absorb_adapters, adapt_like, adapters_in_weights
