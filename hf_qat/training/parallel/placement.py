"""What the loop needs of a way to spread a model over processes."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.data.batching import Batch
from hf_qat.formats.blocks import BlockFiles


class Placement(Protocol):
    replicas: int
    """How many groups of processes work on different rows."""
    replica: int
    part: int
    """Processes that hold the same tensors have the same number."""
    parameters: dict[str, nn.Parameter]
    """Those that this process holds."""

    def backward(self, batches: Sequence[Batch], tokens: int) -> float:
        """Leaves the gradients of the mean loss over all replicas' `tokens`. Returns this rank's share."""

    def squared_norm(self) -> Tensor:
        """This rank's share of the gradient's."""

    def release(self, files: BlockFiles) -> PreTrainedModel:
        """Ends the training, and gives a plain model that pages its blocks from `files`."""


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
