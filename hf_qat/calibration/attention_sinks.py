"""Very short sequences, cut from the calibration text, which show calibration many different first tokens.

In most language models a sequence's first token grows massive activations, and all later tokens attend to it
(the attention sink, Xiao et al. 2024). Long sequences hold too few first tokens to keep that working for all
others, and where it fails, so do the whole sequence's predictions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch, collect, is_causal_lm, measured

_LENGTH = 4
"""Most tokens of a batch must be ordinary ones, since massive activations are told by the batch's median."""
_SHARE_OF_TOKENS = 1 / 8
_MOST_TOKENS = 8192
_FIRST_TOKEN_SHARE = 1 / 128
"""Less than otherwise, or the few first tokens of the long sequences would outweigh all the others."""
_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids", "use_cache"}


def with_short_sequences(
    model: PreTrainedModel, data: Sequence[Batch], any_first_token: bool = False
) -> Sequence[Batch]:
    """`data` and short sequences. Data that always opens alike, as with BOS, gets none by default."""
    if not all(ranks.gathered(_suits(model, data))):
        return data
    texts = [text.cpu() for batch in data for text in batch.sequences()]
    openers = [token for own in ranks.gathered([int(text[0]) for text in texts]) for token in own]
    windows = [text.unfold(0, _LENGTH, 1) for text in texts if len(text) > _LENGTH]
    has_one_opener = len(openers) > 1 and len(set(openers)) == 1 and not any_first_token
    if has_one_opener or not all(ranks.gathered(bool(windows))):
        return data
    tokens = min(_SHARE_OF_TOKENS * sum(batch.tokens for batch in data), _MOST_TOKENS / ranks.count())
    sequences = _one_for_each_first_token(torch.cat(windows))[: max(1, int(tokens) // _LENGTH)]
    lighter = [measured(batch.inputs, batch.inputs["input_ids"], _FIRST_TOKEN_SHARE) for batch in data]
    return lighter + collect(model, [sequences], sequences.numel() * ranks.count())


def _suits(model: PreTrainedModel, data: Sequence[Batch]) -> bool:
    # Recurrent layers, known by their convolution, pad each sequence to a whole chunk, at great cost.
    is_recurrent = any(isinstance(module, nn.Conv1d) for module in model.modules())
    is_text = all(
        batch.inputs.keys() <= _TEXT_INPUTS and batch.inputs["input_ids"].ndim == 2 for batch in data
    )
    return model.main_input_name == "input_ids" and is_causal_lm(model) and is_text and not is_recurrent


def _one_for_each_first_token(windows: Tensor) -> Tensor:
    """One window for each first token, in a random order, in which common tokens tend to come early."""
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    earliest: dict[int, int] = {}
    for index, token in enumerate(windows[:, 0].tolist()):
        earliest.setdefault(token, index)
    return windows[list(earliest.values())]
