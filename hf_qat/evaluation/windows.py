"""The windows of a text that are scored."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.kernels.device import available_memory, default_device

_COPIES_OF_FEATURES = 3
"""The reference's, and the model's while they are joined."""


def require_room(windows: int, length: int, model: PreTrainedModel) -> None:
    """Scoring keeps every token's last hidden state, in fp32."""
    each = _COPIES_OF_FEATURES * 4 * length * model.config.get_text_config().hidden_size
    if windows > (most := max(1, available_memory(default_device()) // each)):
        raise QATError(f"--windows {windows} cannot fit in memory: use fewer than {most}.")


def strided_windows(tokens: Tensor, length: int, stride: int) -> tuple[Tensor, Tensor]:
    """Rows, and which of their tokens count: each token in the first row that has something before it.

    The last row ends with the text. At `stride == length`, the first token of a row has no context and is
    never scored, as in the usual protocol of separate windows.
    """
    if length < 2 or not 0 < stride <= length:
        raise QATError(f"A stride of {stride} cannot work in windows of {length}: use 1 to {length}.")
    if len(tokens) < 2:
        raise QATError("The text has fewer than two tokens: give more text to score on.")
    length = min(length, len(tokens))
    last = len(tokens) - length
    starts = torch.tensor([*range(0, last, stride), last])
    positions = starts.unsqueeze(-1) + torch.arange(length)
    scored_until = torch.cat([starts.new_zeros(1), starts[:-1] + length])
    return tokens[positions].long(), positions >= torch.maximum(scored_until, starts + 1).unsqueeze(-1)
