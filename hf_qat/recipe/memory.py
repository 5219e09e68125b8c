"""Memory planning: chooses the settings with which a run fits its device, its host and its disks."""

import os
import shutil
from collections.abc import Iterator, Set
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import is_torchao_available

from hf_qat.data.prepared import Amount
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.config import TRAIN_MODES
from hf_qat.kernels.device import available_memory
from hf_qat.layers.summary import gibibytes
from hf_qat.recipe.arguments import training_arguments
from hf_qat.recipe.data import sequence_length
from hf_qat.recipe.footprint import Footprint, Setup, Streaming
from hf_qat.recipe.settings import NEEDING_TRAINING, Settings
from hf_qat.serialization.atomic import nearest_existing
from hf_qat.serialization.cache import cache_root
from hf_qat.training.arguments import CHECKPOINTING, compute_dtype
from hf_qat.training.parallel.layout import ONE_PROCESS, ProcessLayout

EIGHT_BIT_ADAM = "adamw_torch_8bit"
MARGIN = 0.08
"""The share of the device that is left for the errors of the estimates."""
_TRAINING_FLAGS = {"train_mode", "num_train_epochs", *NEEDING_TRAINING}
"""Whoever gives one of these wants training, so the recipe never just calibrates in its place."""
_ANY_HOST = 1 << 60


class MemoryPlan:
    """What a run needs and what it may use, from which it chooses a `Setup`."""

    def __init__(
        self,
        settings: Settings,
        skeleton: PreTrainedModel,
        layout: ProcessLayout = ONE_PROCESS,
        is_float: bool = False,
        data: Amount | None = None,
        is_elsewhere: bool = False,
        has_saved_teacher: bool = False,
    ) -> None:
        """`data` is the amount of training data, once the user's files have been read.

        `is_elsewhere` plans for another machine, with a GPU of `--device_memory` unless there is `--use_cpu`.
        """
        given, limit = settings.training, settings.options.memory_limit
        other = torch.device("cuda") if is_elsewhere and not given.get("use_cpu") else None
        length = sequence_length(skeleton, settings.options.max_length)
        arguments = training_arguments(settings, length, layout, data.tokens if data else None, other)
        self.settings, self.arguments, self.device = settings, arguments, other or arguments.device
        dtype = torch.bfloat16 if other and not given.keys() & {"bf16", "fp16"} else compute_dtype(arguments)
        self.footprint = Footprint(skeleton, settings, self.device, dtype, layout, data, has_saved_teacher)
        # The user's flags, over the defaults for a device with room to spare.
        keeps_mode = settings.given.get("num_train_epochs") != 0 or "train_mode" in settings.given
        self.asked = Setup(
            settings.quantization.train_mode if keeps_mode else TRAIN_MODES[-1],
            arguments.optim.value,
            bool(getattr(arguments, CHECKPOINTING)),
            arguments.per_device_train_batch_size,
            arguments.gradient_accumulation_steps,
            arguments.num_train_epochs > 0,
            settings.options.cache_teacher is False,
        )
        # Both are what one process has. Another machine's host is taken to be large enough.
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", layout.processes))
        self.host = _ANY_HOST if is_elsewhere else available_memory(torch.device("cpu")) // neighbours
        free = self.host if is_elsewhere or self.device.type == "cpu" else available_memory(self.device)
        self.available = min(free, limit or free)
        self._is_float = is_float
        # These flags cannot be changed to save memory, even if the user has not given them.
        self._fixed = {*["train_mode"] * is_float, *["optim"] * layout.is_sharded}

    def streaming(self, setup: Setup) -> Streaming:
        """Offloads a model only if its phase would not fit otherwise."""
        footprint, is_cpu, room = self.footprint, self.device.type == "cpu", self._room
        is_split = footprint.layout.is_split
        if self._is_float:
            return Streaming()
        whole = footprint.phases(setup, Streaming())
        student = is_split or max(whole["calibration"], whole["scoring"]) > room
        scored = footprint.phases(setup, Streaming(student=student))["scoring"] > room
        # A CPU reads a block from its file at no cost, and its ranks would each hold a copy.
        teacher = whole["teacher"] > room or (is_split and is_cpu)
        teacher |= is_split and setup.has_live_teacher and whole["training"] > room
        own_blocks = -(-footprint.blocks // (footprint.layout.processes if is_split else 1))
        rounds = -(-own_blocks // footprint.loaded_blocks(setup, room))
        on_host = Streaming(teacher, student, scored, rounds=rounds)
        return replace(
            on_host, on_disk=is_cpu or is_split or footprint.host_bytes(setup, on_host) > self.host
        )

    def peak(self, setup: Setup) -> int:
        return max(self.footprint.phases(setup, self.streaming(setup)).values())

    def fits(self, setup: Setup) -> bool:
        return self.peak(setup) <= self._room

    def choose(self) -> Setup:
        """The best setup that fits and keeps the user's flags. The refusal names one that would fit."""
        allowed = list(self._setups(self.settings.given.keys()))
        if chosen := next(filter(self.fits, allowed), None):
            return self._with_room_on_disk(chosen, allowed)
        longest, needed = self.footprint.longest, gibibytes(int(min(map(self.peak, allowed)) / (1 - MARGIN)))
        is_long = longest > self.footprint.sequence_length
        cut = f"cut the longest example, of {longest:,} tokens, with" if is_long else "lower"
        fix = f"{cut} --max_length, or use more devices under FSDP, or more memory"
        if other := next(filter(self.fits, self._setups(set())), None):
            fix = self._advice(other)
        raise QATError(
            f"The job needs about {needed}, and {self.device} has {gibibytes(self.available)}: {fix}."
        )

    def setup_for_run(self, earlier: dict[str, Any] | None) -> Setup:
        """The `earlier` setup of a run that is resumed, or else the chosen one, if the host has room."""
        is_resumed = earlier and Setup(**earlier) in (self.asked, *self._setups(self.settings.given.keys()))
        setup = Setup(**earlier) if earlier and is_resumed else self.choose()
        if setup.has_live_teacher and self.arguments.dataloader_num_workers:
            raise QATError("A data loader's workers cannot run the teacher: drop --dataloader_num_workers.")
        if is_resumed:
            return setup
        if problem := self._shortage(setup):
            others = filter(self.fits, self._setups(set()))
            other = next((each for each in others if not self._shortage(each)), None)
            raise QATError(f"{problem}{f', or {self._advice(other)}' if other else ''}.")
        return setup

    def notes(self, setup: Setup) -> list[str]:
        """What the user should know of a run with this setup, beyond its flags."""
        streaming, notes = self.streaming(setup), []
        if self._streams(setup) and not self.footprint.layout.is_split:
            home = "on disk" if streaming.on_disk else "on the host"
            which = "model" if streaming.student else "teacher"
            notes.append(f"The {which} is streamed: its blocks wait {home}, and run one at a time.")
        if setup.has_live_teacher and setup.trains:
            size = gibibytes(self.footprint.teacher_cache_bytes)
            notes.append(f"The teacher runs beside the student, in place of a cache of {size}.")
        if self.asked.trains and not setup.trains:
            notes.append("No training mode fits, so the model is only calibrated.")
        return notes

    def host_bytes(self, setup: Setup) -> int:
        """What a process needs of the host's memory. On a CPU that is its peak."""
        is_cpu = self.device.type == "cpu"
        return self.peak(setup) if is_cpu else self.footprint.host_bytes(setup, self.streaming(setup))

    def disk_bytes(self, setup: Setup) -> tuple[int, int]:
        """The most that the output folder and the cache hold."""
        spare = 0 if self.host == _ANY_HOST else self.host - self.host_bytes(setup)
        return self.footprint.output_bytes(setup, self.streaming(setup)), self.footprint.cache_bytes(
            setup, spare
        )

    @property
    def _room(self) -> int:
        return int((1 - MARGIN) * self.available)

    def _with_room_on_disk(self, chosen: Setup, allowed: list[Setup]) -> Setup:
        """Runs the teacher beside the student, if the disk lacks room for its cache and no flag forbids."""
        is_open = self.settings.options.cache_teacher is None and not self.arguments.dataloader_num_workers
        if not (is_open and self.host != _ANY_HOST and self._disk_shortage(chosen)):
            return chosen
        live = next(filter(self.fits, (replace(each, has_live_teacher=True) for each in allowed)), None)
        return live if live and not self._disk_shortage(live) else chosen

    def _streams(self, setup: Setup) -> bool:
        streaming = self.streaming(setup)
        return streaming.teacher or streaming.student

    def _advice(self, setup: Setup) -> str:
        needless = [
            f"--{name}" for name in NEEDING_TRAINING if self.settings.given.get(name) and not setup.trains
        ]
        return f"drop {', '.join(needless)} and " * bool(needless) + f"use {setup.flags()}"

    def _shortage(self, setup: Setup) -> str | None:
        """What the host or a disk lacks, and the fix."""
        if self.device.type != "cpu" and (needed := self.host_bytes(setup)) > self.host:
            return (
                f"The job needs {gibibytes(needed)} on the host, which has {gibibytes(self.host)}: free some"
            )
        if (needed := self.footprint.written_bytes) > self.host // 2:
            return f"Sampling needs {gibibytes(needed)} on the host: lower --train_tokens, or give data"
        return self._disk_shortage(setup)

    def _disk_shortage(self, setup: Setup) -> str | None:
        for_output, for_cache = self.disk_bytes(setup)
        output, cache = (nearest_existing(Path(path)) for path in (self.arguments.output_dir, cache_root()))
        is_one_disk = output.stat().st_dev == cache.stat().st_dev
        for folder, needed, fix in (
            (cache, for_cache, "lower --train_tokens, or set HF_QAT_CACHE to a larger disk"),
            (output, for_output + is_one_disk * for_cache, "free some, or choose another --output_dir"),
        ):
            if needed > (free := shutil.disk_usage(folder).free):
                return f"The job needs {gibibytes(needed)} in {folder}, which has {gibibytes(free)}: {fix}"
        return None

    def _setups(self, keeping: Set[str]) -> Iterator[Setup]:
        """All setups that keep these flags as asked, best first: what costs only time is given up first."""
        asked, keeping = self.asked, keeping | self._fixed
        modes = [asked.train_mode] if "train_mode" in keeping else TRAIN_MODES
        smaller_state = [] if "optim" in keeping or not is_torchao_available() else [EIGHT_BIT_ADAM]
        is_pinned = keeping & {"gradient_checkpointing", CHECKPOINTING}
        checkpointing = [asked.checkpointing] + ([] if is_pinned else [True])
        sizes = [asked.batch_rows] + ([] if "per_device_train_batch_size" in keeping else [1])
        batches = [(rows, asked.accumulation * asked.batch_rows // rows) for rows in sizes]
        ways = list(product(checkpointing, batches))
        if self.device.type != "cpu":  # small batches leave a GPU idle, which costs more than recomputing
            ways.sort(key=lambda way: -way[1][0])
        for mode, optim, (recomputes, batch) in product(modes, [asked.optim, *smaller_state], ways):
            if asked.trains:
                yield Setup(mode, optim, recomputes, *batch, True, asked.has_live_teacher)
        asks_for_training = self.settings.options.objective == "finetune" or keeping & _TRAINING_FLAGS
        if not (asked.trains and asks_for_training):
            # Weights that are held in fp32 need no widening for each pass, which streaming would outweigh.
            if not asked.trains and not self._streams(asked):
                yield asked
            for batch in batches:
                yield Setup(
                    modes[-1], asked.optim, asked.checkpointing, *batch, False, asked.has_live_teacher
                )
