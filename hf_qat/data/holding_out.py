"""Moved."""  # MOVING

from hf_qat.data.pool import HELD_OUT_TOKENS, held_out_count

held_out_rows = held_out_count
__all__ = ["HELD_OUT_TOKENS", "held_out_count", "held_out_rows"]
