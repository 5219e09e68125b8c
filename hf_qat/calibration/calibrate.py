"""Takes a model from round-to-nearest to calibrated scales and codes, by a list of steps on each block."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.activation_cache import Room
from hf_qat.calibration.activation_ranges import OBSERVED_TOKENS, observe_ranges
from hf_qat.calibration.attention_sinks import with_short_sequences
from hf_qat.calibration.batches import Batch, collect, leading, total_tokens
from hf_qat.calibration.block import Block, Step, dense_modules, working_bytes
from hf_qat.calibration.channel_scaling import scale_channels
from hf_qat.calibration.dither import dither
from hf_qat.calibration.experts import report_starved
from hf_qat.calibration.fisher import block_metrics
from hf_qat.calibration.head_outliers import silence_head_outliers
from hf_qat.calibration.hooks import input_groups
from hf_qat.calibration.layerwise import fit_tensor_scales, gptq
from hf_qat.calibration.outside_blocks import quantize_outside_blocks
from hf_qat.calibration.reconstruction import default_passes, reconstruct
from hf_qat.calibration.reuse import RecordedInputs, pays_to_reuse
from hf_qat.calibration.stacks import Replay, find_stacks
from hf_qat.calibration.streaming import streaming
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import evaluating
from hf_qat.integrations.fsdp import GatheredModel
from hf_qat.integrations.peft.float_adapters import adapters_in_weights
from hf_qat.integrations.peft.lora import inner_model
from hf_qat.integrations.private_names import release_pinned_memory
from hf_qat.kernels.device import ambient_dtype, computing_in, release_freed_memory, reuse_freed_memory
from hf_qat.layers.base import find_blocks, find_layers
from hf_qat.layers.inputs import float_inputs
from hf_qat.layers.offloading import holding, is_placeholder
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.states import (
    editable,
    end_float_phase,
    float_weights,
    forget_grid,
    quantized_weights,
    standing_in,
    unquantized,
)
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.log import logger, progress
from hf_qat.serialization.offloading import HostBlocks

DEFAULT_TOKENS = 32_768
_FISHER_TOKENS = 6144


def default_steps(reconstruction_passes: int = 0) -> list[Step]:
    """The methods that calibration runs on each block, in order."""
    steps: list[Step] = [scale_channels, fit_tensor_scales, gptq]
    return [*steps, partial(reconstruct, passes=reconstruction_passes)] if reconstruction_passes else steps


class BlockCheckpoints(Protocol):
    """Where each block goes once it is calibrated. One that can be restored is not calibrated again."""

    def keep(self, name: str, block: nn.Module) -> None: ...
    def restore(self, name: str, block: nn.Module) -> bool: ...


def calibrate(
    model: PreTrainedModel,
    batches: Iterable[Mapping[str, Any] | Tensor],
    max_tokens: int = DEFAULT_TOKENS,
    reconstruction_passes: int | None = None,
    *,
    steps: Sequence[Step] | None = None,
    checkpoints: BlockCheckpoints | None = None,
    any_first_token: bool = False,
    objective: str | None = None,
    device: torch.device | str | None = None,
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
        reconstruction_passes: How often block reconstruction goes over the data; 0 stops after GPTQ.
            By default that is 6 at 2 bits, 3 at 3 bits, 2 for MXFP4, and 1 at 4 bits from 65,536 tokens on.
        steps: What to run on each block instead of `default_steps(reconstruction_passes)`.
        checkpoints: Keeps each finished block, so that an interrupted call can be resumed. Not under FSDP.
        any_first_token: Whether inputs may open with any token, even if all of `batches` open with the same.
        objective: "distill" or "finetune", if it is known which follows. The latent weights then suit it.
        device: Where to calibrate a model that lies on the CPU. It gets one block at a time.
    """
    grids = [layer.grid for layer in trainable_layers(model).values()]
    if max_tokens < 1 or (reconstruction_passes or 0) < 0:
        raise QATError(
            "Calibration cannot work: use max_tokens above 0 and reconstruction_passes of 0 or more."
        )
    if objective not in (None, "distill", "finetune"):
        raise QATError(f"objective={objective!r} is not known: use 'distill', 'finetune' or None.")
    model = inner_model(model)
    end_float_phase(model)
    if is_sharded(model) and checkpoints is not None:
        raise QATError("The blocks of a sharded model cannot be checkpointed: leave out checkpoints.")
    twin = GatheredModel(model) if is_sharded(model) else None
    model, checkpoints = (twin.model, twin) if twin else (model, checkpoints)
    with (
        streaming(model, device) as host,
        undisturbing(model),
        torch.no_grad(),
        float_inputs(trainable_layers(model).values()),
    ):
        data = collect(model, batches, max_tokens)
        if (passes := reconstruction_passes) is None:
            passes = default_passes(grids, total_tokens(data))
        steps = default_steps(passes) if steps is None else steps
        _calibrate_model(model, data, steps, checkpoints, host, any_first_token, objective)
    if twin:
        twin.keep_outside_blocks()


def observe(model: PreTrainedModel, batches: Iterable[Mapping[str, Any] | Tensor]) -> None:
    """Gives static activations their ranges, and leaves the weights alone."""
    plain = GatheredModel(model).model if is_sharded(model) else inner_model(model)
    with undisturbing(plain):
        observe_ranges(plain, collect(plain, batches, OBSERVED_TOKENS))


def _calibrate_model(
    model: PreTrainedModel,
    data: Sequence[Batch],
    steps: Sequence[Step],
    checkpoints: BlockCheckpoints | None,
    host: HostBlocks | None,
    any_first_token: bool,
    objective: str | None,
) -> None:
    with unquantized(trainable_layers(model).values()):  # which spares compiling the kernels of training
        stacks = find_stacks(model, data[0])
    modules = [module for stack in stacks for module in stack.blocks]
    outside, pending = _uncalibrated(model, modules)
    if not pending:
        logger.info("The model is calibrated already, and is left as it is.")
        return
    _warn_if_scarce(pending, data)
    reuse_freed_memory()

    def finish(block: Block) -> None:
        if checkpoints is None or not checkpoints.restore(block.name, block.module):
            _calibrate_block(block, steps, objective)
            if checkpoints is not None:
                checkpoints.keep(block.name, block.module)
        if host is not None:
            host.set_aside(block.name, block.module)

    with adapters_in_weights(model, pending):
        for layer in pending:
            layer.calibrated = False
        for layer in outside:
            forget_grid(layer)
        widened = with_short_sequences(model, data, any_first_token)
        with unquantized(pending):
            metrics = block_metrics(model, modules, leading(data, _FISHER_TOKENS))
            release_freed_memory()
            work, devices = (
                max(map(_working_bytes, modules), default=0),
                {each.latent.device for each in pending},
            )
            room = min(Room.beside(work, device, len(stacks)) for device in devices)
            float_traces = [stack.trace(model, widened, room) for stack in stacks]
            release_freed_memory()
            if model.get_output_embeddings() in outside:
                silence_head_outliers(model, data)
            quantize_outside_blocks(model, outside, data, objective)
        ranks.copy_from(0, (parameter for layer in outside for parameter in layer.parameters()))
        for stack in stacks:
            _walk_stack(
                model, float_traces.pop(0), stack.trace(model, widened, room), widened, metrics, finish
            )
        for layer in pending:
            layer.calibrated = True
        report_starved(model)
        observe_ranges(model, data)


def _working_bytes(block: nn.Module) -> int:
    shapes = [layer.matrix.shape for layer in find_layers(block, TrainableLayer).values()]
    return working_bytes(sum(shape.numel() for shape in shapes), max(map(max, shapes), default=0))


def _uncalibrated(
    model: PreTrainedModel, blocks: Sequence[nn.Module]
) -> tuple[list[TrainableLayer], list[TrainableLayer]]:
    """The layers to calibrate outside the blocks, and those in all. A block is calibrated as a whole."""
    by_block = [find_layers(block, TrainableLayer).values() for block in blocks]
    inside = {layer for layers in by_block for layer in layers}
    outside = [each for each in trainable_layers(model).values() if not (each in inside or each.calibrated)]
    if any(is_placeholder(layer.latent) for layer in outside):
        raise QATError(
            f"The blocks of a {type(model).__name__} do not run one by one, so it cannot be sharded "
            "or streamed: use plain data parallelism, on devices that hold it."
        )
    unfinished = [layers for layers in by_block if not all(layer.calibrated for layer in layers)]
    return outside, outside + [layer for layers in unfinished for layer in layers]


def _walk_stack(
    model: PreTrainedModel,
    original: Replay,
    quantized: Replay,
    data: Sequence[Batch],
    metrics: Mapping[nn.Module, Callable[[], Tensor]],
    finish: Step,
) -> None:
    """Carries the hidden states through a stack, and gives `finish` each block that is not calibrated."""
    names = {module: name for name, module in find_blocks(model).items()}
    for module in progress([calls[0].block for calls in original.calls], "Calibrating", "block"):
        layers, name = find_layers(module, TrainableLayer).values(), names[module]
        pending = [layer for layer in layers if not layer.calibrated]
        with holding(module):
            for layer in pending:
                forget_grid(layer)
            with standing_in(float_weights(pending)):
                dense = [each for each in dense_modules(module) if isinstance(each, TrainableLayer)]
                groups = input_groups(partial(original.run, 0), dense)
                # The first group's inputs are quick to find again, and the last one's are seldom needed.
                middle = [group[0] for group in groups[1:-1]] if pays_to_reuse(original) else []
                recorded = RecordedInputs(middle, original)
                with recorded.recording():
                    following = original.advanced()
            if pending:
                targets = following.inputs
                metric = metrics[module]() if module in metrics else torch.eye(targets[0].shape[-1])
                # With a seed of its own, a block comes out the same in a run that was resumed.
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + ranks.index())
                # A tensor that is carried over as it is may depend on the scale of its block's channels.
                may_scale = not model.hf_quantizer.inventory.carries_inside(name)
                metric = metric.to(targets[0].device)
                sources = original, quantized, targets, recorded
                finish(Block(name, module, groups, data, *sources, metric, generator, may_scale))
                del sources  # or the caches would outlive the block
            original = following
            del recorded
            if original.calls:
                with standing_in(quantized_weights(layers)):
                    quantized = quantized.advanced()


def _calibrate_block(block: Block, steps: Sequence[Step], objective: str | None) -> None:
    with editable(block.layers):
        for step in steps:
            release_freed_memory()
            block.quantized.shortcuts.clear()  # any step may change any weight
            step(block)
        for layer in block.layers:
            if layer.calibrated:
                dither(layer, objective)
            layer.calibrated = True
    ranks.copy_from(0, block.module.parameters())  # unlike devices may round differently


def _warn_if_scarce(layers: list[TrainableLayer], data: Sequence[Batch]) -> None:
    tokens = total_tokens(data)
    width = max(layer.matrix.shape[1] for layer in layers)
    if tokens < 2 * width:
        logger.warning(
            "%d tokens are few to calibrate layers with %d inputs, so quality will suffer: give at least %d.",
            *(tokens, width, 8 * width),
        )


@contextmanager
def undisturbing(model: PreTrainedModel) -> Iterator[None]:
    """Inside, the model is in evaluation mode. Afterwards its modes and the random state are as they were."""
    with (
        torch.random.fork_rng([model.device] if model.device.type == "cuda" else []),
        # Autocast's cache would keep the old values of the biases that calibration changes.
        computing_in(ambient_dtype(model.device), model.device, cache=False),
        _without_hub_kernels(model),
        evaluating(model),
    ):
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            release_pinned_memory()


@contextmanager
def _without_hub_kernels(model: PreTrainedModel) -> Iterator[None]:
    """Those that transformers chooses in evaluation mode need have no backward pass, and calibration does."""
    has_some = model.use_kernels and model.device.type != "cpu"
    if has_some:
        model.use_kernels = False
    try:
        yield
    finally:
        if has_some:
            model.use_kernels = True
