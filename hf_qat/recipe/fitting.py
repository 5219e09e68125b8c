"""Chooses the settings that fit the device, and refuses a job that cannot fit."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from transformers import PreTrainedModel
from transformers.utils import is_torchao_available

from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.data.cache import cache_root
from hf_qat.data.prepared import Amount
from hf_qat.errors import QATError
from hf_qat.kernels.device import available_memory
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import expected_bytes, gibibytes
from hf_qat.loading.config import TRAIN_MODES
from hf_qat.recipe.arguments import CHECKPOINTING, training_arguments
from hf_qat.recipe.budget import default_tokens
from hf_qat.recipe.layout import ONE_PROCESS, Layout
from hf_qat.recipe.memory import Footprint, Setup, Workload
from hf_qat.recipe.output import nearest_existing
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.source import row_length
from hf_qat.training.arguments import compute_dtype

EIGHT_BIT_ADAM = "adamw_torch_8bit"


@dataclass(frozen=True)
class Disk:
    output: int
    cache: int


class Fit:
    def __init__(
        self,
        settings: Settings,
        skeleton: PreTrainedModel,
        layout: Layout = ONE_PROCESS,
        is_float: bool = False,
        rows: Amount | None = None,
    ) -> None:
        """`rows` are the training rows, once the user's data has been read."""
        self.row_length = row_length(skeleton, settings.options.max_length)
        self.longest = rows.longest if rows else self.row_length
        # The user's flags, over the defaults for a device with room to spare.
        arguments = training_arguments(settings, self.row_length, layout, rows.tokens if rows else None)
        self._layout, self._pinned = (
            layout,
            {*settings.given, *["train_mode"] * is_float, *["optim"] * layout.is_sharded},
        )
        self._settings, self.arguments, self.device = settings, arguments, arguments.device
        options, plan = settings.options, make_plan(skeleton, settings.quantization)
        work = Workload(
            arguments.device,
            compute_dtype(arguments),
            self.row_length,
            rows.tokens if rows else default_tokens(options, arguments) or DEFAULT_TOKENS,
            options.objective == "distill",
            not options.has_data,
            settings.quantization.lora_rank,
            layout.share(skeleton),
            layout.is_sharded,
            layout.replicas,
            self.longest,
            rows.learned if rows and options.distill_weight else 0,
        )
        self.footprint = Footprint(skeleton, plan, work)
        self.weight_bytes = expected_bytes(skeleton, plan, skeleton.dtype)
        neighbours = (
            int(os.environ.get("LOCAL_WORLD_SIZE", layout.processes)) if self.device.type == "cpu" else 1
        )
        self.memory = available_memory(arguments.device) // neighbours
        self.asked = Setup(
            settings.quantization.train_mode,
            arguments.optim.value,
            bool(getattr(arguments, CHECKPOINTING)),
            arguments.per_device_train_batch_size,
            arguments.gradient_accumulation_steps,
        )

    def choose(self) -> Setup:
        """The first setup that fits, among those that keep what the user gave."""
        allowed = list(self._setups(keeping=self._pinned))
        if (chosen := next(filter(self._fits, allowed), None)) is not None:
            return chosen
        needed = gibibytes(min(map(self.footprint.peak, allowed)))
        other = next(filter(self._fits, self._setups(keeping=self._pinned - set(self._settings.given))), None)
        cut = (
            f"cut the longest example, of {self.longest:,} tokens, with"
            if self.longest > self.row_length
            else "lower"
        )
        fix = (
            f"use {other.flags()}"
            if other
            else f"{cut} --max_length, or use more devices under FSDP, or more memory"
        )
        raise QATError(
            f"The job needs about {needed}, and {self.device} has {gibibytes(self.memory)}: {fix}."
        )

    def allows(self, setup: Setup) -> bool:
        return setup in self._setups(keeping=self._pinned)

    def settings_for(self, setup: Setup) -> Settings:
        training = {
            **self._settings.training,
            "optim": setup.optim,
            CHECKPOINTING: setup.checkpointing,
            "per_device_train_batch_size": setup.batch_rows,
            "gradient_accumulation_steps": setup.accumulation,
        }
        quantization = self._settings.quantization.replace(train_mode=setup.train_mode)
        return replace(self._settings, quantization=quantization, training=training)

    def disk(self, setup: Setup) -> Disk:
        """The best stage lies beside the one being scored, and checkpoints beside the calibrated blocks."""
        checkpoints = 2 + (self._settings.training.get("save_total_limit") or 0)
        blocks = (3 if self._layout.is_split else 1) * self.footprint.model_bytes(setup)
        output = 2 * self.weight_bytes + blocks + checkpoints * self.footprint.checkpoint_bytes(setup)
        return Disk(output, self.footprint.cache_bytes())

    def require_disk(self, setup: Setup) -> None:
        disk = self.disk(setup)
        output, cache = (nearest_existing(Path(path)) for path in (self.arguments.output_dir, cache_root()))
        shared = output.stat().st_dev == cache.stat().st_dev
        for folder, needed, fix in (
            (cache, disk.cache, "lower --train_tokens, or set HF_QAT_CACHE to a larger disk"),
            (output, disk.output + shared * disk.cache, "free some, or choose another --output_dir"),
        ):
            if needed > (free := shutil.disk_usage(folder).free):
                raise QATError(
                    f"The job needs {gibibytes(needed)} in {folder}, which has {gibibytes(free)}: {fix}."
                )

    def _fits(self, setup: Setup) -> bool:
        return self.footprint.peak(setup) <= self.memory

    def _setups(self, keeping: set[str]) -> Iterator[Setup]:
        """What costs only time is given up first."""
        asked = self.asked
        modes = [asked.train_mode] if "train_mode" in keeping else TRAIN_MODES
        smaller_state = [] if "optim" in keeping or not is_torchao_available() else [EIGHT_BIT_ADAM]
        is_pinned = keeping & {"gradient_checkpointing", CHECKPOINTING}
        checkpointing = [asked.checkpointing] + ([] if is_pinned else [True])
        rows = [asked.batch_rows] + ([] if "per_device_train_batch_size" in keeping else [1])
        optimizers = [asked.optim, *smaller_state]
        for mode, optim, recomputes, batch in product(modes, optimizers, checkpointing, rows):
            yield Setup(mode, optim, recomputes, batch, asked.accumulation * asked.batch_rows // batch)
