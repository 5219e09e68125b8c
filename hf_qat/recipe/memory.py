"""Estimates a run's peak memory and disk from shapes alone. `make bench` holds it to real peaks."""

from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat.data.batching import LONG_EXAMPLE
from hf_qat.data.decoding import row_bytes
from hf_qat.data.holding_out import HELD_OUT_TOKENS
from hf_qat.kernels.device import working_memory
from hf_qat.layers.base import STOCK_TYPES, oriented
from hf_qat.layers.plan import Plan
from hf_qat.layers.roles import OTHER_MODALITY, float_roles

_RUNTIME = 750_000_000
"""Python, torch and transformers, or a GPU's context and workspaces."""
_SLACK = 1.05
"""What allocators hold beyond what is in use."""
_STATE_BYTES = {"adafactor": 0.0, "sgd": 0.0, "4bit": 1.1, "8bit": 2.1}
_ADAM_STATE_BYTES = 8.0


@dataclass(frozen=True)
class Setup:
    """The settings that trade time or quality for memory."""

    train_mode: str
    optim: str
    checkpointing: bool
    batch_rows: int
    accumulation: int = field(default=1, repr=False)
    """It makes up for a smaller batch, so that an update keeps its rows."""

    def flags(self) -> str:
        accumulating = f" --gradient_accumulation_steps {self.accumulation}" if self.accumulation > 1 else ""
        return (
            f"--train_mode {self.train_mode} --optim {self.optim} --gradient_checkpointing "
            f"{str(self.checkpointing).lower()} --per_device_train_batch_size {self.batch_rows}{accumulating}"
        )


@dataclass(frozen=True)
class Workload:
    device: torch.device
    dtype: torch.dtype
    """Of the computation."""
    row_length: int
    tokens: int
    distils: bool
    writes_text: bool
    lora_rank: int
    share: float = 1
    """Of the blocks, on the process that trains the most."""
    is_sharded: bool = False
    replicas: int = 1
    longest: int = 0
    """Of the rows. An example that is longer than a batch is a batch of its own."""
    guided_tokens: int = 0
    """Those of a fine-tune for which the teacher's features are kept."""


class Footprint:
    def __init__(self, skeleton: PreTrainedModel, plan: Plan, work: Workload) -> None:
        self._work, config = work, skeleton.config.get_text_config()
        self._hidden, self._blocks = config.hidden_size, config.num_hidden_layers
        self._vocabulary, self._row_bytes = (
            config.vocab_size,
            row_bytes(skeleton, work.row_length, work.dtype),
        )
        head = skeleton.get_output_embeddings()
        self._head = head.weight.numel()

        self._quantized = self._scales = self._edges = self._tables = self._outputs = 0
        self._in_blocks = self._widest = self._packed = 0
        self._head_is_quantized = False
        unreached = beyond_text(skeleton)
        self._idle = sum(p.numel() for module in unreached for p in module.parameters(recurse=False))
        for name, module in skeleton.named_modules():
            if not isinstance(module, STOCK_TYPES):
                continue
            rows, width = oriented(module, module.weight).shape
            self._head_is_quantized |= module is head and name in plan.schemes
            if f"{name}.weight" in skeleton.all_tied_weights_keys:
                continue
            is_table = isinstance(module, nn.Embedding) or module is head
            if name in plan.schemes:
                self._quantized += rows * width
                self._scales += rows * plan.schemes[name].groups(width)
                self._packed += rows * width * plan.schemes[name].bits // 8
                self._edges += rows + width
            elif is_table:
                self._tables += rows * width
            if not is_table:
                self._in_blocks += rows * width
            if not is_table and module not in unreached:
                self._outputs += rows
                self._widest = max(self._widest, rows, width)
        self._floats = sum(parameter.numel() for parameter in skeleton.parameters()) - self._quantized

    def peak(self, setup: Setup) -> int:
        stages = self._preparing(setup), self._calibrating(setup), self._training(setup), self._scoring(setup)
        return int(_RUNTIME + _SLACK * max(stages))

    def cache_bytes(self) -> int:
        guided = 2 * self._hidden * self._work.guided_tokens
        return cache_bytes(self._work.tokens, self._hidden) if self._work.distils else guided

    def model_bytes(self, setup: Setup) -> int:
        return int(self._model(4 if setup.train_mode == "full" else 1))

    def checkpoint_bytes(self, setup: Setup) -> int:
        return int(self.model_bytes(setup) + _state_bytes(setup.optim) * self._trainable(setup))

    def _model(self, bytes_per_weight: int, share: float = 1) -> float:
        """With a `share` of the blocks, and all that is outside them."""
        whole = bytes_per_weight * self._quantized + 4 * self._floats + 8 * self._scales
        return whole - (1 - share) * self._in_blocks * (bytes_per_weight + 8 * self._scales / self._quantized)

    @property
    def _paged_share(self) -> float:
        """Of the blocks, while they are loaded, or else used one at a time."""
        return 1 if self._work.share == 1 else min(1, 2 / self._blocks)

    def _preparing(self, setup: Setup) -> float:
        teacher: float = 4 * (self._quantized + self._floats - self._in_blocks)
        teacher += (4 if setup.train_mode == "full" else 2) * self._in_blocks * self._work.share
        rows = (self._work.tokens + min(HELD_OUT_TOKENS, self._work.tokens // 4)) // self._work.row_length
        cache = min(rows * self._row_bytes, working_memory(self._work.device))
        return teacher + (cache if self._work.writes_text else 0)

    def _calibrating(self, setup: Setup) -> float:
        is_full, block = setup.train_mode == "full", self._in_blocks / self._blocks
        tokens = self._usual_tokens(setup)
        logits = 12 * tokens * self._vocabulary
        fisher = (
            0.7 * self._activations(tokens, not is_full or self._work.share < 1)
            + logits
            + 4 * self._blocks * self._hidden**2
        )
        rounding = 4 * (3 * block + 4 * self._widest**2)
        reconstruction = 4 * 7 * block + self._activations(tokens, False) / self._blocks
        return (
            self._model(4 if is_full else 2, self._paged_share)
            + 4 * self._head
            + max(fisher, rounding, reconstruction)
        )

    def _training(self, setup: Setup) -> float:
        is_full = setup.train_mode == "full"
        activations = max(
            self._activations(self._usual_tokens(setup), setup.checkpointing),
            self._activations(self._work.longest, checkpointing=True),
        )
        work, trainable = self._work, self._trainable(setup) * self._work.share
        weights = self._model(4 if is_full else 1, work.share)
        if work.is_sharded:  # two gathered blocks, and their gradients
            weights += 16 * self._in_blocks / self._blocks
        elif work.share < 1 and is_full and (self._head_is_quantized or not work.distils):
            trainable += (1 - work.share) * self._head
        has_buckets = work.replicas > 1 and work.share == 1  # data parallelism never frees the gradients
        resident = weights + 4 * self._head + _state_bytes(setup.optim) * trainable
        head = (3 if is_full else 4) * 4 * self._head if self._head_is_quantized else 0
        if is_full and not (work.distils or self._head_is_quantized):
            head = 4 * self._head  # the loss gathers its gradient before the backward pass
        # Gradients take the place of the activations that the backward pass has used.
        passing = sorted([4 * trainable, activations + head])
        return resident + passing[1] + (1 if has_buckets else 0.5) * passing[0]

    def _scoring(self, setup: Setup) -> float:
        """The saved model is loaded beside the one that is trained."""
        packed = self._packed + 8 * self._scales + 4 * self._floats
        return (
            self._model(4 if setup.train_mode == "full" else 2, self._paged_share) + 4 * self._head + packed
        )

    def _usual_tokens(self, setup: Setup) -> int:
        """Of the largest batch, long examples aside."""
        return max(setup.batch_rows * self._work.row_length, min(self._work.longest, LONG_EXAMPLE))

    def _trainable(self, setup: Setup) -> int:
        if setup.train_mode == "full":
            frozen = self._idle + (self._tables if self._work.distils else 0)
            return self._scales + self._quantized + self._floats - frozen
        return self._scales + (self._work.lora_rank * self._edges if setup.train_mode == "lora" else 0)

    def _activations(self, tokens: int, checkpointing: bool) -> float:
        per_token = 4 * 4 * self._hidden + self._work.dtype.itemsize * 1.8 * self._outputs / self._blocks
        if checkpointing:
            return tokens * (4 * self._hidden * self._blocks + per_token)
        return tokens * per_token * self._blocks


def beyond_text(model: PreTrainedModel) -> set[nn.Module]:
    """The modules that the recipe's rows never reach, such as a vision tower."""
    return {model.get_submodule(name) for name, role in float_roles(model).items() if role == OTHER_MODALITY}


def cache_bytes(tokens: int, hidden_size: int) -> int:
    """The teacher's features, and the hidden states that calibration passes from block to block."""
    return tokens * hidden_size * (2 + 4 * 4)


def _state_bytes(optim: str) -> float:
    return next((size for part, size in _STATE_BYTES.items() if part in optim), _ADAM_STATE_BYTES)
