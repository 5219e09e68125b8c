"""How a run is spread over processes. The launcher decides that, but for the pipeline's stages."""

import atexit
import gc
import os
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise

import torch
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.kernels.device import default_device
from hf_qat.recipe.launcher import processes_asked_for
from hf_qat.recipe.settings import Settings
from hf_qat.training.parallel.splitting import stage_bounds

PATIENCE_SECONDS = 7200
"""The others wait while the first rank saves or scores."""


@dataclass(frozen=True)
class Layout:
    processes: int = 1
    stages: int = 1
    is_sharded: bool = False

    def __post_init__(self) -> None:
        if self.processes < 1 or self.processes % self.stages:
            raise QATError(
                f"--pipeline_stages {self.stages} does not divide {self.processes} process(es): "
                f"launch {self.stages}, {2 * self.stages} or another multiple with --num_processes."
            )
        if self.is_sharded and self.stages > 1:
            raise QATError("FSDP and --pipeline_stages both split the model: keep one.")

    @property
    def replicas(self) -> int:
        """How many groups of processes train on different rows."""
        return self.processes // self.stages

    @property
    def is_split(self) -> bool:
        """Whether no process holds the whole model."""
        return self.is_sharded or self.stages > 1

    def share(self, skeleton: PreTrainedModel) -> float:
        """The largest share of the blocks that one process trains."""
        if self.stages == 1:
            return 1 / self.processes if self.is_sharded else 1
        bounds = stage_bounds(skeleton, self.stages)
        return max(stop - start for start, stop in pairwise(bounds)) / bounds[-1]

    def __str__(self) -> str:
        if self.stages > 1:
            return f"{self.replicas} replica(s) of a {self.stages}-stage pipeline"
        if self.processes == 1:
            return "one process"
        return f"{self.processes} processes, {'sharded by FSDP2' if self.is_sharded else 'data parallel'}"


ONE_PROCESS = Layout()


def take_layout(settings: Settings, processes: int | None = None) -> tuple[Layout, Settings]:
    """The recipe shards the model itself, so the request for FSDP is taken out of the libraries' sight."""
    if processes is None:
        processes = int(os.environ.get("WORLD_SIZE", 1))
        if processes == 1 and (asked := processes_asked_for()) > 1:
            raise QATError(
                f"accelerate was asked for {asked} processes and started one: on CPUs too, launch with "
                "--multi_gpu, or with recipes/accelerate/cpu.yaml."
            )
    training = dict(settings.training)
    flag = str(training.pop("fsdp", False)).lower()
    if flag not in ("true", "yes", "full_shard", "false", "no"):
        raise QATError(f"--fsdp {flag} is not a choice that the recipe has: use true or false.")
    wants_fsdp = [flag not in ("false", "no"), os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"]
    if "fsdp_config" in training:
        raise QATError("--fsdp_config has no effect in the recipe, which shards block by block: drop it.")
    layout = Layout(processes, settings.options.pipeline_stages, any(wants_fsdp) and processes > 1)
    return layout, replace(settings, training=training)


def connect_cpus(settings: Settings, layout: Layout) -> None:
    """`TrainingArguments` would do so too, but without its timeout."""
    is_on_cpus = settings.training.get("use_cpu") or default_device().type == "cpu"
    if is_on_cpus and layout.processes > 1 and not torch.distributed.is_initialized():
        patience = timedelta(seconds=settings.training.get("ddp_timeout", PATIENCE_SECONDS))
        torch.distributed.init_process_group(settings.training.get("ddp_backend") or "gloo", timeout=patience)
        atexit.register(_disconnect)


def _disconnect() -> None:
    """A thread of gloo's that is still at work when the interpreter ends aborts the process."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.collect()
