"""Inference layers whose weights stay packed."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.kernels.packed_weight import PackedWeight
from hf_qat.layers.base import CONVOLUTIONS, QuantizedLayer, as_stock, become, find_layers
from hf_qat.layers.weights import computed


class PackedLayer(QuantizedLayer):
    """A layer whose codes stay packed. A convolution keeps torch's `forward`, which reads `weight`."""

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


class _PackedEmbedding(PackedLayer):
    def forward(self, input: Tensor) -> Tensor:
        return self.packed.lookup(input)


def make_packed(module: nn.Module, packed: PackedWeight) -> PackedLayer:
    """Turns a layer whose float weight has been removed into one that uses `packed`."""
    kind = _PackedEmbedding if isinstance(module, nn.Embedding) else _PackedProjection
    layer = become(module, PackedLayer if isinstance(module, CONVOLUTIONS) else kind, "Packed")
    layer.scheme, layer.packed = packed.scheme, packed
    return layer


def decode_in_bf16(model: PreTrainedModel) -> None:
    """Makes a model in fp32 or fp16 decode on the fast kernels. Its other operations keep their dtype."""
    head = getattr(model.get_output_embeddings(), "packed", None)
    for layer in find_layers(model, _PackedProjection).values():
        layer.packed.decode_in_bf16(is_head=layer.packed is head)
