"""Moved."""  # MOVING

from hf_qat.evaluation.prompts import worst_chats

__all__ = ["worst_chats"]
