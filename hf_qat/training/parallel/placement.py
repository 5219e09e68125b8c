"""How a model is spread over processes: the base class of FSDP's and the pipeline's placements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hf_qat.data.batching import Batch
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.training.objective import Objective


class Placement(ABC):
    kind: str
    """The placement's name in its checkpoints."""
    objective: Objective
    replicas: int
    """How many data-parallel groups of processes there are, of which this process is in number `replica`."""
    replica: int
    part: int
    """The index of this process's shard or stage. Processes with the same one hold the same tensors."""
    parameters: dict[str, nn.Parameter]
    """The parameters that this process holds, by name."""

    @abstractmethod
    def backward(self, batches: Sequence[Batch], tokens: int) -> float:
        """Computes the gradients of the mean loss over all replicas' `tokens`. Returns this rank's loss."""

    @abstractmethod
    def squared_norm(self) -> Tensor:
        """This rank's term in the sum that is the squared norm of the whole gradient."""

    @abstractmethod
    def release(self, files: OffloadFolder) -> PreTrainedModel:
        """Ends training, and returns an unsplit model whose blocks are offloaded to `files`."""


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
