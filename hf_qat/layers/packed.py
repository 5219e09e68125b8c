"""Inference layers whose weights stay packed."""

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.kernels.packed_weight import PackedWeight
from hf_qat.layers.base import QuantizedLayer, as_stock, become, find_layers
from hf_qat.layers.weights import computed


class PackedLayer(QuantizedLayer):
    packed: PackedWeight

    @property
    def weight(self) -> Tensor:
        """An expanded copy, for a parent that bypasses `forward`."""
        return computed(as_stock(self, self.packed.expanded()))

    def quantized(self) -> QuantizedWeight:
        return self.packed.quantized()


class _PackedProjection(PackedLayer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        outputs = self.packed.matmul(input)
        return outputs if self.bias is None else outputs + self.bias


class PackedLinear(_PackedProjection, nn.Linear):  # type: ignore[misc, override]
    pass


class PackedConv1D(_PackedProjection, Conv1D):
    __repr__ = nn.Module.__repr__


class PackedConv1d(PackedLayer, nn.Conv1d):  # type: ignore[override]
    pass


class PackedConv2d(PackedLayer, nn.Conv2d):  # type: ignore[override]
    pass


class PackedEmbedding(PackedLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.packed.lookup(input)


def make_packed(module: nn.Module, packed: PackedWeight) -> PackedLayer:
    """`module` must already be without its float weight."""
    layer = become(module, (PackedLinear, PackedConv1D, PackedConv1d, PackedConv2d, PackedEmbedding))
    layer.scheme, layer.packed = packed.scheme, packed
    return layer


def decode_in_bf16(model: PreTrainedModel) -> None:
    """Makes a model in fp32 or fp16 decode on the fast kernels. All between them keeps its dtype."""
    head = getattr(model.get_output_embeddings(), "packed", None)
    for layer in find_layers(model, _PackedProjection).values():
        layer.packed.decode_in_bf16(is_head=layer.packed is head)
