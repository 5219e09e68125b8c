"""How training is spread over processes: data parallel, sharded by FSDP2, or in a pipeline."""

from dataclasses import dataclass
from itertools import pairwise

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.training.parallel.splitting import stage_bounds


@dataclass(frozen=True)
class ProcessLayout:
    processes: int = 1
    stages: int = 1
    """The pipeline's stages, or 1 without a pipeline."""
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
        """How many groups of processes train on different sequences."""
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
        """Unfinished runs record these words, and resume only where they are the same."""
        if self.stages > 1:
            return f"{self.replicas} replica(s) of a {self.stages}-stage pipeline"
        if self.processes == 1:
            return "one process"
        return f"{self.processes} processes, {'sharded by FSDP2' if self.is_sharded else 'data parallel'}"


ONE_PROCESS = ProcessLayout()
