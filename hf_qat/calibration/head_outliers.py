"""Silences the outliers among a head's inputs, which llama.cpp's rounding of inputs cannot bear.

llama.cpp rounds the inputs of a quantized matrix to 8 bits, in blocks of 32 or 256. In GPT-2 a few inputs of
the head are hundreds of times larger than the rest, which then round to nearly nothing. Yet the head's
columns for those inputs hardly vary over the vocabulary, so they do little but shift all logits alike. The
final LayerNorm can drop them, and its bias on the other channels makes up for their mean.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch, leading
from hf_qat.calibration.hooks import hooked, watching_inputs
from hf_qat.calibration.stacks import run_without_head
from hf_qat.grids.activations import fake_quantize_blocks
from hf_qat.grids.scheme import GGML_GRIDS
from hf_qat.kernels.device import in_full_precision
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger

_TOKENS, _SCORED_TOKENS = 1024, 256
_MOST_CHANNELS = 8
_OUTLIER = 32
"""In mean sizes of the median input."""
_NEEDED_SHARE = 0.5
"""Few tokens are scored, so the norm is changed only if that leaves less than this share of their KL."""
_DAMPING = 0.01
_ROWS_AT_ONCE = 1024


@torch.no_grad()
def silence_head_outliers(model: PreTrainedModel, batches: Sequence[Batch]) -> None:
    """Changes the final LayerNorm, if the head has one of llama.cpp's grids. It needs `unquantized`."""
    head = model.get_output_embeddings()
    if not (isinstance(head, TrainableLayer) and head.grid.name in GGML_GRIDS):
        return
    if not (norms := [each for each in model.modules() if type(each) is nn.LayerNorm]):
        return
    norm, inputs = _source_of_inputs(model, head, norms, leading(batches, _TOKENS))
    if norm is None or norm.bias is None:
        return
    sizes = inputs.abs().mean(0)
    largest = sizes.topk(_MOST_CHANNELS)
    if len(outliers := largest.indices[largest.values > _OUTLIER * sizes.median()]):
        with in_full_precision(inputs.device):
            sample = inputs[:: math.ceil(len(inputs) / _SCORED_TOKENS)]
            expected = head(sample).float().log_softmax(-1)
            fisher = _fisher(head.float_weight(), expected.exp().mean(0))
            options = [_silencing(outliers[:count], inputs, fisher) for count in range(len(outliers) + 1)]
            kl = [_kl_after_rounding(head, expected, sample * kept + shift) for kept, shift in options]
        if min(kl) < _NEEDED_SHARE * kl[0]:
            kept, shift = options[count := kl.index(min(kl))]
            norm.weight.mul_(kept)
            norm.bias.mul_(kept).add_(shift)
            logger.info("Silenced %d outliers before the head, whose inputs llama.cpp rounds.", count)
    ranks.copy_from(0, norm.parameters())


def _source_of_inputs(
    model: PreTrainedModel, head: TrainableLayer, norms: Sequence[nn.LayerNorm], batches: Sequence[Batch]
) -> tuple[nn.LayerNorm | None, Tensor]:
    """The norm whose outputs are the head's inputs, if there is one, and those inputs without padding."""
    seen: dict[str, Any] = {}
    inputs = []
    with (
        hooked(norms, lambda norm, args, kwargs, output: seen.update(norm=norm, output=output), after=True),
        watching_inputs([head], lambda _, given: seen.update(inputs=given)),
    ):
        for batch in batches:
            run_without_head(model, batch)
            inputs.append(seen["inputs"][batch.root_weights(seen["inputs"]) > 0].float())
    is_source = "norm" in seen and torch.equal(seen["output"].flatten(0, -2), seen["inputs"])
    return seen["norm"] if is_source else None, torch.cat(inputs)


def _fisher(weight: Tensor, shares: Tensor) -> Tensor:
    """The covariance of the head's rows, weighted by their tokens' shares: what errors in its inputs cost."""
    mean, fisher = shares @ weight, weight.new_zeros(2 * weight.shape[1:])
    for rows, share in zip(weight.split(_ROWS_AT_ONCE), shares.split(_ROWS_AT_ONCE), strict=True):
        weighted = (rows - mean) * share.sqrt().unsqueeze(-1)
        fisher.addmm_(weighted.T, weighted)
    return fisher


def _silencing(channels: Tensor, inputs: Tensor, fisher: Tensor) -> tuple[Tensor, Tensor]:
    """A factor of 0 for the channels and 1 for the others, and the shift of those that best replaces them."""
    kept = torch.ones_like(inputs[0]).index_fill_(0, channels, 0)
    among_kept = fisher * kept * kept.unsqueeze(-1)
    among_kept.diagonal().add_(_DAMPING * fisher.diagonal().mean())
    return kept, torch.linalg.solve(among_kept, kept * (fisher @ (inputs.mean(0) * (1 - kept))))


def _kl_after_rounding(head: TrainableLayer, expected: Tensor, inputs: Tensor) -> float:
    """With the widest blocks that the width allows, so that the choice suits every type of the head."""
    block_size = max(grid.block_size for grid in GGML_GRIDS.values() if grid.fits(inputs.shape[1]))
    found = head(fake_quantize_blocks(inputs, block_size)).float().log_softmax(-1)
    return float(nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True))
