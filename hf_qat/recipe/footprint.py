"""Estimates a run's peak memory and disk from the model's shapes.

`make bench` and `make gpu-check` compare the estimates with real peaks.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat.calibration.activation_cache import HOST_SHARE
from hf_qat.calibration.block import working_bytes
from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.calibration.reconstruction import default_passes
from hf_qat.data.batching import LONG_EXAMPLE, tokens_in_a_pass
from hf_qat.data.decoding import decoding_bytes
from hf_qat.data.pool import HELD_OUT_TOKENS
from hf_qat.data.prepared import Amount
from hf_qat.kernels.device import RUNTIME_BYTES, working_memory
from hf_qat.layers.base import STOCK_TYPES, oriented
from hf_qat.layers.experts import expert_parts, find_experts
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import expected_bytes
from hf_qat.recipe.budget import (
    activation_cache_bytes,
    calibration_tokens,
    default_tokens,
    teacher_cache_bytes,
)
from hf_qat.recipe.data import sequence_length
from hf_qat.recipe.settings import Settings
from hf_qat.training.arguments import CHECKPOINTING
from hf_qat.training.parallel.layout import ProcessLayout
from hf_qat.training.rates import own_embedding
from hf_qat.training.sequence_trainer import beyond_text

_HOST_RUNTIME = 3_000_000_000
"""Python, torch and CUDA's libraries, on the host of a GPU."""
_PINNING = 1.5
"""torch rounds the size of each pinned tensor up to a power of two."""
_FEWEST_SAMPLED = 16
"""The sequences that a GPU must be able to write at once. It takes more where they fit."""
_BYTES_PER_WRITTEN_TOKEN = 29
"""In memory: its prompt, its random number, its mask, and itself while the batches are joined."""
_SLACK = 1.05
"""What allocators hold beyond what is in use."""
_STATE_BYTES = {"adafactor": 0.0, "sgd": 0.0, "4bit": 1.1, "8bit": 2.1}
"""An optimizer's bytes for each trained parameter, by a part of its name."""
_ADAM_STATE_BYTES = 8.0


@dataclass(frozen=True)
class Setup:
    """The settings that trade time or quality for memory. Its `repr` is part of a run's identity on disk."""

    train_mode: str
    optim: str
    checkpointing: bool
    batch_rows: int
    accumulation: int = field(default=1, repr=False)
    """It makes up for a smaller batch, so that an update keeps its sequences."""
    trains: bool = field(default=True, repr=False)
    has_live_teacher: bool = field(default=False, repr=False, compare=False)
    """Whether the teacher runs beside the student, in place of a cache of its outputs."""

    def flags(self) -> str:
        if not self.trains:
            batch = f"--per_device_train_batch_size {self.batch_rows}"
            return f"--train_mode {self.train_mode} --num_train_epochs 0 {batch}"
        accumulating = f" --gradient_accumulation_steps {self.accumulation}" if self.accumulation > 1 else ""
        return (
            f"--train_mode {self.train_mode} --optim {self.optim} --gradient_checkpointing "
            f"{str(self.checkpointing).lower()} --per_device_train_batch_size {self.batch_rows}{accumulating}"
        )

    def applied_to(self, settings: Settings) -> Settings:
        training = {
            **settings.training,
            "optim": self.optim,
            CHECKPOINTING: self.checkpointing,
            "per_device_train_batch_size": self.batch_rows,
            "gradient_accumulation_steps": self.accumulation,
            **({} if self.trains else {"num_train_epochs": 0}),
        }
        quantization = settings.quantization.replace(train_mode=self.train_mode)
        return replace(settings, quantization=quantization, training=training)


@dataclass(frozen=True)
class Streaming:
    """Which models of a run have their blocks offloaded outside training. That costs only time."""

    teacher: bool = False
    student: bool = False
    scored: bool = False
    """A saved candidate, while it is scored."""
    on_disk: bool = False
    """Otherwise the blocks are in the host's memory."""
    rounds: int = 1
    """In how many parts such a model is loaded."""


class Footprint:
    """Counts a model's parameters by kind, and from those estimates the bytes of each phase of a run."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype,
        layout: ProcessLayout,
        data: Amount | None,
        has_saved_teacher: bool = False,
    ) -> None:
        options, config = settings.options, skeleton.config.get_text_config()
        self.layout, self._device, self._dtype = layout, device, dtype
        self._share = layout.share(skeleton)  # of the blocks, on the process that trains the most
        self._distils, self._writes_text = options.objective == "distill", not options.has_data
        self._limit, self._has_saved_teacher = options.memory_limit, has_saved_teacher
        self._hidden, self.blocks = config.hidden_size, config.num_hidden_layers
        self._vocabulary, self._lora_rank = config.vocab_size, settings.quantization.lora_rank

        self.sequence_length = sequence_length(skeleton, options.max_length)
        self.longest = data.longest if data else self.sequence_length  # in tokens, among the examples
        self._tokens = data.tokens if data else default_tokens(options, device) or DEFAULT_TOKENS
        calibrated = calibration_tokens(options, self._tokens)
        self._calibrated = {
            True: calibrated,
            False: calibrated if options.calibration_tokens else self._tokens,
        }
        """By whether the run trains."""
        # A fine-tune caches the teacher's hidden states only for the tokens that it learns.
        taught = self._tokens if self._distils else data.learned if data and options.distill_weight else 0
        self.teacher_cache_bytes = teacher_cache_bytes(taught, self._hidden)
        self.written_bytes = self._writes_text * _BYTES_PER_WRITTEN_TOKEN * self._tokens
        table, may_split = own_embedding(skeleton), calibrated < self._tokens or options.max_minutes
        self._learned_embedding = table.numel() if table is not None and may_split else 0
        timed = 1 if settings.training.get("save_strategy") == "no" else 2  # a signal always writes one
        self._checkpoints = timed + (settings.training.get("save_total_limit") or 0)

        plan = make_plan(skeleton, settings.quantization)
        grids = [each.grid for each in plan.schemes.values()]
        self._reconstructs = {
            trains: bool(options.max_size or default_passes(grids, tokens))
            for trains, tokens in self._calibrated.items()
        }
        self.weight_bytes = expected_bytes(skeleton, plan, skeleton.dtype)
        self._kv_cache_per_sequence = decoding_bytes(skeleton, self.sequence_length, self._dtype)
        head = skeleton.get_output_embeddings()
        self._head = head.weight.numel()

        self._quantized = self._in_blocks = self._float_embeddings = 0  # weights
        self._learned_scales = self._grid_bytes = self._packed_bytes = 0
        self._lora_per_rank = self._outputs_per_token = self._widest = 0
        self._head_is_quantized = False
        unreached, routed = beyond_text(skeleton), expert_parts(skeleton)
        experts = max((len(each.experts) for each in find_experts(skeleton).values()), default=1)
        active = min(1, (getattr(config, "num_experts_per_tok", None) or experts) / experts)
        self._beyond_text = sum(p.numel() for module in unreached for p in module.parameters(recurse=False))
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
                grid = plan.schemes[name].grid
                for spec in grid.specs.values():  # held in fp32, and a learned one has a gain beside it
                    self._learned_scales += spec.is_learned * rows * spec.blocks(width)
                    self._grid_bytes += 4 * (1 + spec.is_learned) * rows * spec.blocks(width)
                self._packed_bytes += rows * width * grid.bits // 8
                self._lora_per_rank += rows + width
            elif is_table:
                self._float_embeddings += rows * width
            if not is_table:
                self._in_blocks += rows * width
            if not is_table and module not in unreached:
                self._outputs_per_token += math.ceil(rows * active) if module in routed else rows
                self._widest = max(self._widest, rows, width)
        self._floats = sum(parameter.numel() for parameter in skeleton.parameters()) - self._quantized

    def phases(self, setup: Setup, streaming: Streaming) -> dict[str, int]:
        """What the device must hold in each phase. Caches take more where more is free."""
        phases = {
            "teacher": self._preparing(setup, streaming),
            "calibration": self._calibrating(setup, streaming),
            "training": self._training(setup) + self._live_teacher(setup, streaming) if setup.trains else 0,
            "scoring": self._scoring(setup, streaming),
        }
        return {name: int(RUNTIME_BYTES + _SLACK * size) for name, size in phases.items()}

    def loaded_blocks(self, setup: Setup, room: int) -> int:
        """How many blocks can be loaded at once in `room`. A CPU takes no more than calibration will need."""
        size = _float_bytes(setup)
        outside, block = self._model(size, 0) + 4 * self._head, self._block_bytes(size) / self.blocks
        fitting = int(((room - RUNTIME_BYTES) / _SLACK - outside) / block) - 2
        return max(1, min(fitting, 16 // size) if self._device.type == "cpu" else fitting)

    def host_bytes(self, setup: Setup, streaming: Streaming) -> int:
        """What one process holds on the host of an accelerator. A file is put together there."""
        teacher = streaming.teacher * (_PINNING if self._writes_text else 1)
        held = max(teacher, streaming.student) * self._block_bytes(_float_bytes(setup))
        held += streaming.scored * self._block_bytes(1)
        training = setup.trains * self.checkpoint_bytes(setup) * self._share
        return int(_HOST_RUNTIME + max((0 if streaming.on_disk else held) + self.weight_bytes, training))

    def output_bytes(self, setup: Setup, streaming: Streaming) -> int:
        """The best candidate lies beside the one being scored, and checkpoints beside calibrated blocks."""
        total: float = 2 * self.weight_bytes + self.model_bytes(setup)
        if streaming.on_disk:
            copies = 1 if self.layout.is_split else self.layout.processes
            held = self._block_bytes(_float_bytes(setup)) + setup.trains * self.model_bytes(setup)
            total += copies * max(streaming.teacher, streaming.student) * held
            total += self.layout.processes * streaming.scored * self._block_bytes(1)
        return int(total + setup.trains * self._checkpoints * self.checkpoint_bytes(setup))

    def cache_bytes(self, setup: Setup, spare_host_bytes: int) -> int:
        """A GPU's host keeps calibration's hidden states off the disk, as far as it has room."""
        pinned = HOST_SHARE * max(0, spare_host_bytes) * (self._device.type == "cuda")
        teacher = 0 if setup.has_live_teacher else self.teacher_cache_bytes
        activations = activation_cache_bytes(self._calibrated[setup.trains], self._hidden, self._device)
        return int(teacher + max(0, activations - pinned))

    def model_bytes(self, setup: Setup) -> int:
        return int(self._model(4 if setup.train_mode == "full" else 1))

    def checkpoint_bytes(self, setup: Setup) -> int:
        return int(self.model_bytes(setup) + _state_bytes(setup.optim) * self._trainable(setup))

    def _model(self, bytes_per_weight: int, share: float = 1) -> float:
        """The bytes of a trainable model with a `share` of its blocks, and all that is outside them."""
        whole = bytes_per_weight * self._quantized + 4 * self._floats + self._grid_bytes
        return whole - (1 - share) * self._block_bytes(bytes_per_weight)

    def _block_bytes(self, bytes_per_weight: int) -> float:
        return self._in_blocks * (bytes_per_weight + self._grid_bytes / self._quantized)

    def _resident_share(self, is_offloaded: bool) -> float:
        """The share of the blocks that is in memory outside training."""
        return min(1, 2 / self.blocks) if is_offloaded else 1

    def _teacher(self, setup: Setup, streaming: Streaming) -> float:
        size = 4 if self._has_saved_teacher else _float_bytes(setup)  # a saved model is expanded to fp32
        blocks = size * self._in_blocks * self._resident_share(streaming.teacher)
        return 4 * (self._quantized + self._floats - self._in_blocks) + blocks

    def _live_teacher(self, setup: Setup, streaming: Streaming) -> float:
        return self._teacher(setup, streaming) if setup.has_live_teacher else 0

    def _preparing(self, setup: Setup, streaming: Streaming) -> float:
        tokens = self._tokens + min(HELD_OUT_TOKENS, self._tokens // 4)
        wanted = tokens // self.sequence_length * self._kv_cache_per_sequence
        if self._device.type == "cpu":
            sampling = min(wanted, working_memory(self._device, self._limit))
        else:
            sampling = min(wanted, 2 * _FEWEST_SAMPLED * self._kv_cache_per_sequence) + 2 * self._head
        # The head is copied for scoring while the teacher is still there.
        reading = 4 * self._head + self._activations(tokens_in_a_pass(self._device), False) / self.blocks
        return self._teacher(setup, streaming) + max(sampling * self._writes_text, reading)

    def _calibrating(self, setup: Setup, streaming: Streaming) -> float:
        tokens = self._usual_tokens(setup)
        recomputes = setup.train_mode != "full" or streaming.student
        logits = 12 * tokens * self._vocabulary
        fisher = 0.7 * self._activations(tokens, recomputes) + logits + 4 * self.blocks * self._hidden**2
        block = working_bytes(self._in_blocks / self.blocks, self._widest, self._reconstructs[setup.trains])
        block += int(self._activations(tokens, False) / self.blocks)
        model = self._model(_float_bytes(setup), self._resident_share(streaming.student))
        return model + 4 * self._head + max(fisher, block)

    def _training(self, setup: Setup) -> float:
        is_full = setup.train_mode == "full"
        activations = max(
            self._activations(self._usual_tokens(setup), setup.checkpointing),
            self._activations(self.longest, checkpointing=True),
        )
        trainable = self._trainable(setup) * self._share
        weights = self._model(4 if is_full else 1, self._share)
        if self.layout.is_sharded:  # two gathered blocks, and their gradients
            weights += 16 * self._in_blocks / self.blocks
        elif self._share < 1 and is_full and (self._head_is_quantized or not self._distils):
            trainable += (1 - self._share) * self._head
        has_buckets = self.layout.replicas > 1 and self._share == 1  # DDP never frees the gradients
        resident = weights + 4 * self._head + _state_bytes(setup.optim) * trainable
        head = (3 if is_full else 4) * 4 * self._head if self._head_is_quantized else 0
        if is_full and not (self._distils or self._head_is_quantized):
            head = 4 * self._head  # the loss gathers its gradient before the backward pass
        # Gradients take the place of the activations that the backward pass has used.
        passing = sorted([4 * trainable, activations + head])
        return resident + passing[1] + (1 if has_buckets else 0.5) * passing[0]

    def _scoring(self, setup: Setup, streaming: Streaming) -> float:
        """The saved model is loaded beside the one that is trained."""
        packed = self._packed_bytes + self._grid_bytes / 4 + 4 * self._floats
        scored = self._model(1, self._resident_share(True)) if streaming.scored else packed
        student = self._model(_float_bytes(setup), self._resident_share(streaming.student))
        return (
            student
            + 4 * self._head
            + scored
            + self._activations(tokens_in_a_pass(self._device), False) / self.blocks
        )

    def _usual_tokens(self, setup: Setup) -> int:
        """The tokens of the largest batch, long examples aside."""
        return max(setup.batch_rows * self.sequence_length, min(self.longest, LONG_EXAMPLE))

    def _trainable(self, setup: Setup) -> int:
        if setup.train_mode == "full":
            frozen = (
                self._beyond_text + max(0, self._float_embeddings - self._learned_embedding) * self._distils
            )
            return self._learned_scales + self._quantized + self._floats - frozen
        return self._learned_scales + (
            self._lora_rank * self._lora_per_rank if setup.train_mode == "lora" else 0
        )

    def _activations(self, tokens: int, checkpointing: bool) -> float:
        per_token = 4 * 4 * self._hidden + self._dtype.itemsize * 1.8 * self._outputs_per_token / self.blocks
        if checkpointing:
            return tokens * (4 * self._hidden * self.blocks + per_token)
        return tokens * per_token * self.blocks


def _float_bytes(setup: Setup) -> int:
    """Of a weight that awaits calibration, or of the teacher's."""
    return 4 if setup.train_mode == "full" else 2


def _state_bytes(optim: str) -> float:
    return next((size for part, size in _STATE_BYTES.items() if part in optim), _ADAM_STATE_BYTES)
