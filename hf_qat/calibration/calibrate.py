"""Takes a model from round-to-nearest to a calibrated grid, one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.batches import Batch, collect, leading
from hf_qat.calibration.block import Block, Side
from hf_qat.calibration.fisher import block_metrics
from hf_qat.calibration.folding import fold_block
from hf_qat.calibration.layerwise import round_block
from hf_qat.calibration.loose import round_loose
from hf_qat.calibration.reconstruction import reconstruct
from hf_qat.calibration.stacks import Stack, Trace, find_stacks
from hf_qat.calibration.survey import survey_block
from hf_qat.errors import QATError
from hf_qat.kernels.device import ambient_dtype, computing_in
from hf_qat.layers.base import find_layers
from hf_qat.layers.states import editable, forget_grid, standing_in, unquantized
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.log import logger, progress

DEFAULT_TOKENS = 32_768
DEFAULT_PASSES = 1
_FISHER_TOKENS = 6144


def calibrate(
    model: PreTrainedModel,
    batches: Iterable[Mapping[str, Any] | Tensor],
    max_tokens: int = DEFAULT_TOKENS,
    reconstruction_passes: int = DEFAULT_PASSES,
) -> None:
    """Chooses the scales and codes that best reproduce the model's float outputs on `batches`.

    It overwrites the latent weights, so copy the teacher first. It computes in the dtype of an enclosing
    autocast, and leaves the random state and the training mode as they were. A block whose layers are all
    calibrated already keeps its codes and scales.

    Args:
        model: A model loaded with `quantization_config=QATConfig()`.
        batches: What the model's forward pass takes, or tensors of token ids. They are read once.
        max_tokens: Reading stops at the batch that reaches this many tokens.
        reconstruction_passes: How often gradient descent on each block goes over the data; 0 only rounds.
    """
    layers = list(trainable_layers(model).values())
    if max_tokens < 1 or reconstruction_passes < 0:
        raise QATError(
            "Calibration cannot work: use max_tokens above 0 and reconstruction_passes of 0 or more."
        )
    with _undisturbing(model), torch.no_grad():
        data = collect(model, batches, max_tokens)
        stacks = find_stacks(model, data[0])
        blocks = [block for stack in stacks for block in stack.blocks]
        by_block = [list(find_layers(block, TrainableLayer).values()) for block in blocks]
        stacked = {layer for members in by_block for layer in members}
        loose = [layer for layer in layers if layer not in stacked and not layer.calibrated]
        pending = loose + [
            layer for members in by_block if not all(each.calibrated for each in members) for layer in members
        ]
        if not pending:
            logger.info("The model is calibrated already, and is left as it is.")
            return
        _warn_if_scarce(pending, data)
        for layer in pending:
            forget_grid(layer)
        with unquantized(pending):
            originals = [stack.trace(model, data) for stack in stacks]
            metrics = block_metrics(model, blocks, leading(data, _FISHER_TOKENS))
            round_loose(model, loose, data)
        for stack in stacks:
            traces = originals.pop(0), stack.trace(model, data)
            _calibrate_stack(stack, *traces, data, metrics, reconstruction_passes)
        for layer in layers:
            layer.calibrated = True


def _calibrate_stack(
    stack: Stack,
    original: Trace,
    quantized: Trace,
    data: Sequence[Batch],
    metrics: Mapping[nn.Module, Callable[[], Tensor]],
    passes: int,
) -> None:
    generator = torch.Generator().manual_seed(0)
    float_inputs, inputs = original.inputs, quantized.inputs
    for index in progress(range(len(stack.blocks)), "Calibrating", "block"):
        module = stack.blocks[index]
        float_side, side = Side(original.calls[index], float_inputs), Side(quantized.calls[index], inputs)
        pending = [layer for layer in find_layers(module, TrainableLayer).values() if not layer.calibrated]
        with unquantized(pending):
            targets = float_side.outputs()
        metric = metrics[module]() if module in metrics else torch.eye(targets[0].shape[-1])
        block = Block(module, data, float_side, side, targets, metric.to(targets[0].device))
        if pending:
            with editable(pending):
                _calibrate_block(block, passes, generator)
        if index + 1 < len(stack.blocks):
            with standing_in({layer: layer.quantized().dequantize() for layer in block.layers}):
                float_inputs, inputs = targets, side.outputs()


def _calibrate_block(block: Block, passes: int, generator: torch.Generator) -> None:
    survey = survey_block(block, generator)
    fold_block(block, survey)
    round_block(block, survey)
    if passes:
        reconstruct(block, passes * len(block.batches), generator)


def _warn_if_scarce(layers: list[TrainableLayer], data: Sequence[Batch]) -> None:
    tokens, width = sum(batch.tokens for batch in data), max(layer.matrix.shape[1] for layer in layers)
    if tokens < 2 * width:
        logger.warning(
            "%d tokens are few to calibrate layers with %d inputs, so quality will suffer: give at least %d.",
            *(tokens, width, 8 * width),
        )


@contextmanager
def _undisturbing(model: PreTrainedModel) -> Iterator[None]:
    modes: dict[nn.Module, bool] = {module: module.training for module in model.modules()}
    with (
        torch.random.fork_rng([model.device] if model.device.type == "cuda" else []),
        # Autocast's cache would keep the old values of the biases that calibration changes.
        computing_in(ambient_dtype(model.device), model.device, cache=False),
    ):
        model.eval()
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            for module, mode in modes.items():
                module.training = mode
