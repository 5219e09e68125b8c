"""Memory planning: estimates a run's peak memory and disk from shapes, and chooses settings that fit.

`make bench` compares the estimates with real peaks.
"""

import os
import shutil
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainingArguments
from transformers.utils import is_torchao_available

from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.data.batching import LONG_EXAMPLE
from hf_qat.data.decoding import decoding_bytes
from hf_qat.data.pool import HELD_OUT_TOKENS
from hf_qat.data.prepared import Amount
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.config import TRAIN_MODES
from hf_qat.kernels.device import available_memory, working_memory
from hf_qat.layers.base import STOCK_TYPES, oriented
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import expected_bytes, gibibytes
from hf_qat.recipe.arguments import training_arguments
from hf_qat.recipe.data import cache_bytes, default_tokens, sequence_length
from hf_qat.recipe.settings import Settings
from hf_qat.serialization.atomic import nearest_existing
from hf_qat.serialization.cache import cache_root
from hf_qat.training.arguments import CHECKPOINTING, compute_dtype
from hf_qat.training.parallel.layout import ONE_PROCESS, ProcessLayout
from hf_qat.training.sequence_trainer import beyond_text

EIGHT_BIT_ADAM = "adamw_torch_8bit"
_RUNTIME = 750_000_000
"""Python, torch and transformers, or a GPU's context and workspaces."""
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

    def flags(self) -> str:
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
        }
        quantization = settings.quantization.replace(train_mode=self.train_mode)
        return replace(settings, quantization=quantization, training=training)


class MemoryPlan:
    """What a run needs and what it may use, from which it chooses a `Setup`."""

    def __init__(
        self,
        settings: Settings,
        skeleton: PreTrainedModel,
        layout: ProcessLayout = ONE_PROCESS,
        is_float: bool = False,
        data: Amount | None = None,
    ) -> None:
        """`data` is the amount of training data, once the user's files have been read."""
        length = sequence_length(skeleton, settings.options.max_length)
        arguments = training_arguments(settings, length, layout, data.tokens if data else None)
        self.settings, self.arguments = settings, arguments
        self.footprint = Footprint(skeleton, settings, arguments, layout, data)
        # The user's flags, over the defaults for a device with room to spare.
        self.asked = Setup(
            settings.quantization.train_mode,
            arguments.optim.value,
            bool(getattr(arguments, CHECKPOINTING)),
            arguments.per_device_train_batch_size,
            arguments.gradient_accumulation_steps,
        )
        is_cpu = arguments.device.type == "cpu"
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", layout.processes)) if is_cpu else 1
        self.available = available_memory(arguments.device) // neighbours  # to one process
        # These flags cannot be changed to save memory, even if the user has not given them.
        self._fixed = {*["train_mode"] * is_float, *["optim"] * layout.is_sharded}

    def fits(self, setup: Setup) -> bool:
        return self.footprint.peak(setup) <= self.available

    def choose(self) -> Setup:
        """The best setup that fits and keeps the user's flags. The refusal names one that would fit."""
        allowed = list(self._setups(self.settings.given.keys()))
        if chosen := next(filter(self.fits, allowed), None):
            return chosen
        longest, needed = self.footprint.longest, gibibytes(min(map(self.footprint.peak, allowed)))
        is_long = longest > self.footprint.sequence_length
        cut = f"cut the longest example, of {longest:,} tokens, with" if is_long else "lower"
        fix = f"{cut} --max_length, or use more devices under FSDP, or more memory"
        if other := next(filter(self.fits, self._setups(set())), None):
            fix = f"use {other.flags()}"
        has = f"{self.arguments.device} has {gibibytes(self.available)}"
        raise QATError(f"The job needs about {needed}, and {has}: {fix}.")

    def setup_for_run(self, earlier: dict[str, Any] | None) -> Setup:
        """The `earlier` setup of a run that is resumed, or else the chosen one, if the disks have room."""
        if earlier and Setup(**earlier) in self._setups(self.settings.given.keys()):
            return Setup(**earlier)
        for_output, for_cache = self.disk_bytes(setup := self.choose())
        output, cache = (nearest_existing(Path(path)) for path in (self.arguments.output_dir, cache_root()))
        is_one_disk = output.stat().st_dev == cache.stat().st_dev
        for folder, needed, fix in (
            (cache, for_cache, "lower --train_tokens, or set HF_QAT_CACHE to a larger disk"),
            (output, for_output + is_one_disk * for_cache, "free some, or choose another --output_dir"),
        ):
            if needed > (free := shutil.disk_usage(folder).free):
                raise QATError(
                    f"The job needs {gibibytes(needed)} in {folder}, which has {gibibytes(free)}: {fix}."
                )
        return setup

    def disk_bytes(self, setup: Setup) -> tuple[int, int]:
        """The most that the output folder and the cache hold.

        The best candidate lies beside the one being scored, and checkpoints beside the calibrated blocks.
        """
        footprint, checkpoints = self.footprint, 2 + (self.settings.training.get("save_total_limit") or 0)
        blocks = (3 if footprint.layout.is_split else 1) * footprint.model_bytes(setup)
        output = 2 * footprint.weight_bytes + blocks + checkpoints * footprint.checkpoint_bytes(setup)
        return output, footprint.cache_bytes

    def _setups(self, keeping: Set[str]) -> Iterator[Setup]:
        """All setups that keep these flags as asked, best first: what costs only time is given up first."""
        asked, keeping = self.asked, keeping | self._fixed
        modes = [asked.train_mode] if "train_mode" in keeping else TRAIN_MODES
        smaller_state = [] if "optim" in keeping or not is_torchao_available() else [EIGHT_BIT_ADAM]
        is_pinned = keeping & {"gradient_checkpointing", CHECKPOINTING}
        checkpointing = [asked.checkpointing] + ([] if is_pinned else [True])
        sizes = [asked.batch_rows] + ([] if "per_device_train_batch_size" in keeping else [1])
        optimizers = [asked.optim, *smaller_state]
        for mode, optim, recomputes, batch in product(modes, optimizers, checkpointing, sizes):
            yield Setup(mode, optim, recomputes, batch, asked.accumulation * asked.batch_rows // batch)


class Footprint:
    """Counts a model's parameters by kind, and from those estimates the bytes of each phase of a run."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        settings: Settings,
        arguments: TrainingArguments,
        layout: ProcessLayout,
        data: Amount | None,
    ) -> None:
        options, config = settings.options, skeleton.config.get_text_config()
        self.layout, self._device, self._dtype = layout, arguments.device, compute_dtype(arguments)
        self._share = layout.share(skeleton)  # of the blocks, on the process that trains the most
        self._distils, self._writes_text = options.objective == "distill", not options.has_data
        self._hidden, self._blocks = config.hidden_size, config.num_hidden_layers
        self._vocabulary, self._lora_rank = config.vocab_size, settings.quantization.lora_rank

        self.sequence_length = sequence_length(skeleton, options.max_length)
        self.longest = data.longest if data else self.sequence_length  # in tokens, among the examples
        self._tokens = data.tokens if data else default_tokens(options, arguments) or DEFAULT_TOKENS
        # A fine-tune caches the teacher's hidden states only for the tokens that it learns.
        guided = 2 * self._hidden * data.learned if data and options.distill_weight else 0
        self.cache_bytes = cache_bytes(self._tokens, self._hidden) if self._distils else guided

        plan = make_plan(skeleton, settings.quantization)
        self.weight_bytes = expected_bytes(skeleton, plan, skeleton.dtype)
        self._kv_cache_per_sequence = decoding_bytes(skeleton, self.sequence_length, self._dtype)
        head = skeleton.get_output_embeddings()
        self._head = head.weight.numel()

        self._quantized = self._in_blocks = self._float_embeddings = 0  # weights
        self._learned_scales = self._grid_bytes = self._packed_bytes = 0
        self._lora_per_rank = self._outputs_per_token = self._widest = 0
        self._head_is_quantized = False
        unreached = beyond_text(skeleton)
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
                self._outputs_per_token += rows
                self._widest = max(self._widest, rows, width)
        self._floats = sum(parameter.numel() for parameter in skeleton.parameters()) - self._quantized

    def peak(self, setup: Setup) -> int:
        phases = self._preparing(setup), self._calibrating(setup), self._training(setup), self._scoring(setup)
        return int(_RUNTIME + _SLACK * max(phases))

    def model_bytes(self, setup: Setup) -> int:
        return int(self._model(4 if setup.train_mode == "full" else 1))

    def checkpoint_bytes(self, setup: Setup) -> int:
        return int(self.model_bytes(setup) + _state_bytes(setup.optim) * self._trainable(setup))

    def _model(self, bytes_per_weight: int, share: float = 1) -> float:
        """The bytes of a trainable model with a `share` of its blocks, and all that is outside them."""
        whole = bytes_per_weight * self._quantized + 4 * self._floats + self._grid_bytes
        return whole - (1 - share) * self._in_blocks * (bytes_per_weight + self._grid_bytes / self._quantized)

    @property
    def _resident_share(self) -> float:
        """The share of the blocks that is in memory outside training: two blocks, if they are offloaded."""
        return 1 if self._share == 1 else min(1, 2 / self._blocks)

    def _preparing(self, setup: Setup) -> float:
        teacher: float = 4 * (self._quantized + self._floats - self._in_blocks)
        teacher += (4 if setup.train_mode == "full" else 2) * self._in_blocks * self._share
        tokens = self._tokens + min(HELD_OUT_TOKENS, self._tokens // 4)
        sequences = tokens // self.sequence_length
        cache = min(sequences * self._kv_cache_per_sequence, working_memory(self._device))
        return teacher + (cache if self._writes_text else 0)

    def _calibrating(self, setup: Setup) -> float:
        is_full, block = setup.train_mode == "full", self._in_blocks / self._blocks
        tokens = self._usual_tokens(setup)
        logits = 12 * tokens * self._vocabulary
        fisher = (
            0.7 * self._activations(tokens, not is_full or self._share < 1)
            + logits
            + 4 * self._blocks * self._hidden**2
        )
        gptq = 4 * (3 * block + 4 * self._widest**2)
        reconstruction = 4 * 7 * block + self._activations(tokens, False) / self._blocks
        return (
            self._model(4 if is_full else 2, self._resident_share)
            + 4 * self._head
            + max(fisher, gptq, reconstruction)
        )

    def _training(self, setup: Setup) -> float:
        is_full = setup.train_mode == "full"
        activations = max(
            self._activations(self._usual_tokens(setup), setup.checkpointing),
            self._activations(self.longest, checkpointing=True),
        )
        trainable = self._trainable(setup) * self._share
        weights = self._model(4 if is_full else 1, self._share)
        if self.layout.is_sharded:  # two gathered blocks, and their gradients
            weights += 16 * self._in_blocks / self._blocks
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

    def _scoring(self, setup: Setup) -> float:
        """The saved model is loaded beside the one that is trained."""
        packed = self._packed_bytes + self._grid_bytes + 4 * self._floats
        return (
            self._model(4 if setup.train_mode == "full" else 2, self._resident_share)
            + 4 * self._head
            + packed
        )

    def _usual_tokens(self, setup: Setup) -> int:
        """The tokens of the largest batch, long examples aside."""
        return max(setup.batch_rows * self.sequence_length, min(self.longest, LONG_EXAMPLE))

    def _trainable(self, setup: Setup) -> int:
        if setup.train_mode == "full":
            frozen = self._beyond_text + (self._float_embeddings if self._distils else 0)
            return self._learned_scales + self._quantized + self._floats - frozen
        return self._learned_scales + (
            self._lora_rank * self._lora_per_rank if setup.train_mode == "lora" else 0
        )

    def _activations(self, tokens: int, checkpointing: bool) -> float:
        per_token = 4 * 4 * self._hidden + self._dtype.itemsize * 1.8 * self._outputs_per_token / self._blocks
        if checkpointing:
            return tokens * (4 * self._hidden * self._blocks + per_token)
        return tokens * per_token * self._blocks


def _state_bytes(optim: str) -> float:
    return next((size for part, size in _STATE_BYTES.items() if part in optim), _ADAM_STATE_BYTES)
