"""Takes a model from round-to-nearest to a calibrated grid, one block at a time."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch, collect, leading
from hf_qat.calibration.block import Block, Side
from hf_qat.calibration.experts import report_starved
from hf_qat.calibration.fisher import block_metrics
from hf_qat.calibration.folding import fold_block
from hf_qat.calibration.layerwise import round_block
from hf_qat.calibration.loose import round_loose
from hf_qat.calibration.ranges import OBSERVED_TOKENS, observe_ranges
from hf_qat.calibration.reconstruction import reconstruct
from hf_qat.calibration.short_rows import with_short_rows
from hf_qat.calibration.stacks import Stack, Trace, find_stacks
from hf_qat.calibration.survey import survey_block
from hf_qat.errors import QATError
from hf_qat.kernels.device import ambient_dtype, computing_in, release_freed_memory
from hf_qat.layers.adapters import inner_model
from hf_qat.layers.base import find_blocks, find_layers
from hf_qat.layers.float_adapters import adapters_in_weights
from hf_qat.layers.inputs import float_inputs
from hf_qat.layers.paging import holding, is_hollow
from hf_qat.layers.sharding import Twin, is_sharded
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
    *,
    checkpoints: "Keeper | None" = None,
    any_first_token: bool = False,
) -> None:
    """Chooses the scales and codes that best reproduce the model's float outputs on `batches`.

    It overwrites the latent weights, so copy the teacher first. It computes in the dtype of an enclosing
    autocast, and leaves the random state and the training mode as they were. A block whose layers are all
    calibrated already keeps its codes and scales. Under `torch.distributed` every rank must call it, with
    batches of its own, and all end with the same model.

    Args:
        model: A model loaded with `quantization_config=QATConfig()`.
        batches: What the model's forward pass takes, or tensors of token ids. They are read once.
        max_tokens: Reading stops at the batch that reaches this many tokens, over all ranks.
        reconstruction_passes: How often gradient descent on each block goes over the data; 0 only rounds.
    """
    trainable_layers(model)
    if max_tokens < 1 or reconstruction_passes < 0:
        raise QATError(
            "Calibration cannot work: use max_tokens above 0 and reconstruction_passes of 0 or more."
        )
    model = inner_model(model)
    twin = Twin(model) if is_sharded(model) else None
    calibrate_keeping(
        twin or checkpoints,
        twin.model if twin else model,
        batches,
        max_tokens,
        reconstruction_passes,
        any_first_token,
    )
    if twin:
        twin.keep_the_rest()


def observe(model: PreTrainedModel, batches: Iterable[Mapping[str, Any] | Tensor]) -> None:
    """Gives static activations their ranges, and leaves the weights alone."""
    plain = Twin(model).model if is_sharded(model) else inner_model(model)
    with undisturbing(plain):
        observe_ranges(plain, collect(plain, batches, OBSERVED_TOKENS))


class Keeper(Protocol):
    """Where each block goes once it is calibrated, and may come from instead of being calibrated again."""

    def keep(self, name: str, block: nn.Module) -> None: ...
    def restore(self, name: str, block: nn.Module) -> bool: ...


def calibrate_keeping(
    keeper: Keeper | None,
    model: PreTrainedModel,
    batches: Iterable[Mapping[str, Any] | Tensor],
    max_tokens: int,
    passes: int = DEFAULT_PASSES,
    any_first_token: bool = False,
) -> None:
    layers = list(trainable_layers(model).values())
    with undisturbing(model), torch.no_grad(), float_inputs(layers), ExitStack() as adapters:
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
        if any(is_hollow(layer.latent) for layer in loose):
            raise QATError(
                f"The blocks of a {type(model).__name__} do not run one by one, so it cannot be sharded: "
                "use plain data parallelism."
            )
        _warn_if_scarce(pending, data)
        adapters.enter_context(adapters_in_weights(model, pending))
        for layer in pending:
            layer.calibrated = False
        for layer in loose:
            forget_grid(layer)
        widened = with_short_rows(model, data, any_first_token)
        with unquantized(pending):
            originals = [stack.trace(model, widened) for stack in stacks]
            release_freed_memory()
            metrics = block_metrics(model, blocks, leading(data, _FISHER_TOKENS))
            release_freed_memory()
            round_loose(model, loose, data)
        ranks.copy_from(0, (parameter for layer in loose for parameter in layer.parameters()))
        names = {block: name for name, block in find_blocks(model).items()}
        # A tensor that is carried over as it is may depend on the scale of its block's channels.
        unscaled = set(filter(model.hf_quantizer.inventory.carries_inside, names.values()))
        settle = partial(_settle, keeper, names, unscaled, passes)
        for stack in stacks:
            traces = originals.pop(0), stack.trace(model, widened)
            _calibrate_stack(stack, *traces, widened, metrics, settle)
        for layer in layers:
            layer.calibrated = True
        report_starved(model)
        observe_ranges(model, data)


def _calibrate_stack(
    stack: Stack,
    original: Trace,
    quantized: Trace,
    data: Sequence[Batch],
    metrics: Mapping[nn.Module, Callable[[], Tensor]],
    settle: Callable[[Block], None],
) -> None:
    exact_inputs, inputs = original.inputs, quantized.inputs
    for index in progress(range(len(stack.blocks)), "Calibrating", "block"):
        module = stack.blocks[index]
        float_side, side = Side(original.calls[index], exact_inputs), Side(quantized.calls[index], inputs)
        pending = [layer for layer in find_layers(module, TrainableLayer).values() if not layer.calibrated]
        with holding(module):
            for layer in pending:
                forget_grid(layer)
            with unquantized(pending):
                targets = float_side.outputs()
            metric = metrics[module]() if module in metrics else torch.eye(targets[0].shape[-1])
            block = Block(module, data, float_side, side, targets, metric.to(targets[0].device))
            if pending:
                settle(block)
            if index + 1 < len(stack.blocks):
                with standing_in({layer: layer.quantized_matrix() for layer in block.layers}):
                    exact_inputs, inputs = targets, side.outputs()


def _settle(
    keeper: Keeper | None, names: Mapping[nn.Module, str], unscaled: set[str], passes: int, block: Block
) -> None:
    name = names[block.module]
    if keeper is not None and keeper.restore(name, block.module):
        return
    # With a seed of its own, a block comes out the same in a run that was resumed.
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + ranks.index())
    with editable(block.layers):
        _calibrate_block(block, name not in unscaled, passes, generator)
    ranks.copy_from(0, block.module.parameters())  # unlike devices may round differently
    if keeper is not None:
        keeper.keep(name, block.module)


def _calibrate_block(block: Block, may_scale: bool, passes: int, generator: torch.Generator) -> None:
    release_freed_memory()
    survey = survey_block(block, generator)
    release_freed_memory()
    if may_scale:
        fold_block(block, survey)
    survey.input_products.clear()
    round_block(block, survey)
    release_freed_memory()
    if passes:
        reconstruct(block, passes * len(block.batches), generator)


def _warn_if_scarce(layers: list[TrainableLayer], data: Sequence[Batch]) -> None:
    tokens, width = (
        sum(ranks.gathered(sum(batch.tokens for batch in data))),
        max(layer.matrix.shape[1] for layer in layers),
    )
    if tokens < 2 * width:
        logger.warning(
            "%d tokens are few to calibrate layers with %d inputs, so quality will suffer: give at least %d.",
            *(tokens, width, 8 * width),
        )


@contextmanager
def undisturbing(model: PreTrainedModel) -> Iterator[None]:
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
