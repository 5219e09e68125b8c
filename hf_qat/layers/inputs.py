"""The part of a trainable layer that quantizes its inputs."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.grids.activations import FP4, fake_quantize_inputs, static_scale
from hf_qat.grids.observers import BINS, histogram_of, next_range
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.base import overriding

OBSERVED = ("input_range", "input_histogram")


class QuantizesInputs(nn.Module):
    """A mixin that quantizes a layer's inputs, and observes their range if their scale is static.

    A forward pass only counts values, and `update_ranges` moves the range between steps. So gradient
    accumulation, recomputed activations and several processes all give the range of one plain pass.
    """

    scheme: Scheme
    input_range: Tensor | None
    """The largest input that a static scale is made for. It is 0 until something has been observed."""
    input_histogram: Tensor | None
    seen: Tensor | None = None
    """The histogram since the last update, while observing."""
    rounds_inputs = True
    range_owner: str | None = None
    """Layers with the same name here share one range, because a runtime keeps one input scale for them."""

    def add_observer(self, device: torch.device) -> None:
        is_static = self.scheme.has_input_scale
        for name, size in zip(OBSERVED, (1, BINS), strict=True):
            self.register_buffer(name, torch.zeros(size, device=device) if is_static else None)

    @property
    def input_scale(self) -> Tensor | None:
        if self.input_range is None:
            return None
        if not torch.compiler.is_compiling() and not self.input_range.any():
            raise QATError(
                "The activations have no ranges yet: add QuantizerPlugin() to the Trainer's callbacks, "
                "or call hf_qat.calibrate first."
            )
        return static_scale(self.input_range, self.scheme.activations)

    def quantize_inputs(self, inputs: Tensor) -> Tensor:
        if self.seen is not None:
            self.seen += histogram_of(inputs.abs().amax() if self.scheme.activations == FP4 else inputs)
        if not self.rounds_inputs:
            return inputs
        return fake_quantize_inputs(inputs, self.input_scale, self.scheme.activations)


def float_inputs(layers: Iterable[QuantizesInputs]) -> AbstractContextManager[None]:
    """A context in which the layers do not quantize their inputs. They still observe them."""
    return overriding("rounds_inputs", dict.fromkeys(layers, False))


def start_observing(layers: Iterable[QuantizesInputs]) -> None:
    for layer in layers:
        if layer.input_histogram is not None:
            layer.seen = torch.zeros_like(layer.input_histogram)


def update_ranges(layers: Iterable[QuantizesInputs], observer: str) -> None:
    """Ends `start_observing`, and sets each range from what all ranks have seen."""
    histograms = {layer: layer.seen for layer in layers if layer.seen is not None}
    ranks.add_up(histograms.values())
    pooled: dict[object, Tensor] = {}
    for layer, seen in histograms.items():
        owner = layer.range_owner or layer
        pooled[owner] = pooled[owner] + seen.to(pooled[owner].device) if owner in pooled else seen
    for layer, own in histograms.items():
        layer.seen, seen = None, pooled[layer.range_owner or layer].to(own.device)
        if layer.input_histogram is not None and layer.input_range is not None and seen.any():
            layer.input_histogram += seen
            current, so_far = float(layer.input_range), layer.input_histogram
            if layer.scheme.activations == FP4:  # its blocks have scales too, so clipping would gain nothing
                layer.input_range.fill_(max(current, next_range("min-max", current, seen, so_far)))
            else:
                layer.input_range.fill_(next_range(observer, current, seen, so_far))
