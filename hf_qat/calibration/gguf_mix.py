"""`grid="gguf"`: chooses one of llama.cpp's types for each tensor, for the least KL in a file of a size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_qat.calibration.batches import Batch, leading
from hf_qat.calibration.head_outliers import silence_head_outliers
from hf_qat.calibration.mixed_precision import (
    Candidate,
    Overrides,
    allocate_in_time,
    measured_batches,
    parse_size,
    unreachable,
)
from hf_qat.calibration.sensitivity import kl_of_rounded_inputs, kl_of_schemes
from hf_qat.data.sequences import Sequences
from hf_qat.grids.scheme import GGML_GRIDS, Scheme
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.layers.base import oriented
from hf_qat.layers.plan import Plan, make_plan
from hf_qat.layers.states import unquantized
from hf_qat.layers.summary import megabytes
from hf_qat.layers.trainable import trainable_layers
from hf_qat.log import logger, silenced
from hf_qat.serialization.source import Source
from hf_qat.targets.gguf.size import file_bytes, tensor_bytes
from hf_qat.targets.gguf.tensors import layers_by_tensor

_TYPES = [Scheme(grid) for name, grid in GGML_GRIDS.items() if name != "q4_0"]
"""IQ4_NL has the size of Q4_0, and less error."""
_TIMES = {
    "q2_k": (1.7, 1.0),
    "q3_k": (1.0, 1.45),
    "iq4_xs": (0.8, 1.55),
    "iq4_nl": (1.0, 1.0),
    "q4_k": (1.25, 0.95),
    "q5_0": (2.35, 1.7),
    "q5_k": (0.9, 1.6),
    "q6_k": (1.05, 1.25),
    "q8_0": (1.85, 1.5),
}
"""What a product takes on a prompt and on a reply, beside IQ4_NL's, in llama.cpp's kernels for x86-64."""
_INTERLEAVED_ROWS = 8
_REPLIES_ROW_BY_ROW = {"q2_k": 1.2, "iq4_nl": 1.65, "q4_k": 1.35}
"""These types are quick only where llama.cpp can interleave the rows, which GPT-2's 50,257 rule out."""
_PLAIN_FILES = [
    ("q2_k", "iq4_nl"),
    ("q3_k", "iq4_nl"),
    ("iq4_nl", "iq4_nl"),
    ("iq4_nl", "q5_0"),
    ("q6_k", "q8_0"),
    ("q8_0", "q8_0"),
]
"""By size, files like llama-quantize's: the type where K types fit the width, and the type elsewhere."""
_PLAIN_HEAD = _PLAIN_FILES.index(("q6_k", "q8_0"))
_ALLOWED_SLOWDOWN = 1.08
_MEASURED_EXPERTS = 8
_TOKENS_OF_ROUNDED_INPUTS = 1024


@dataclass(frozen=True)
class _Tensor:
    """A tensor of the file whose type is open: one layer, a tied pair, or a stack of experts."""

    pattern: str
    """The key of `overrides` that matches its layers."""
    measured: list[str]
    """The layers whose sensitivity stands for the tensor's."""
    layers: int
    sizes: dict[Scheme, int]
    """Its bytes in each type that its width allows."""
    start: Scheme
    products: tuple[int, int]
    """The weights that a token of a prompt, and one of a reply, is multiplied by. Prompts skip the head."""
    is_head: bool
    rows: int

    def extra_bytes(self, scheme: Scheme) -> int:
        """Beyond those of its smallest type."""
        return self.sizes[scheme] - min(self.sizes.values())

    def times(self, scheme: Scheme) -> tuple[float, ...]:
        prompt, reply = _TIMES[scheme.grid.name]
        if self.rows % _INTERLEAVED_ROWS:
            reply = _REPLIES_ROW_BY_ROW.get(scheme.grid.name, reply)
        return self.products[0] * prompt, self.products[1] * reply


class GGUFMix:
    """Made from the model's skeleton, so that a limit that cannot be met is refused before any long work.

    Without a `max_size`, the file is no larger than with the types that `request` starts from.
    """

    def __init__(
        self,
        max_size: str | None,
        source: Source,
        skeleton: PreTrainedModel,
        request: QATConfig,
        mixes_embeddings: bool = True,
    ) -> None:
        plan = make_plan(skeleton, request)
        size = file_bytes(skeleton, plan.schemes, skeleton.dtype, source)
        limit = parse_size(max_size) if max_size else size
        self._overrides = request.overrides
        self.tensors = _open_tensors(skeleton, plan, mixes_embeddings)
        self._least = size - sum(each.extra_bytes(each.start) for each in self.tensors)
        if self._least > limit:
            raise unreachable(
                str(max_size), self._least, "" if mixes_embeddings else ", or drop --embedding_bits"
            )
        self._spare_bytes = limit - self._least

    def fit(self, model: PreTrainedModel, sequences: Sequences) -> Overrides:
        """The overrides that give each tensor its type."""
        batches = measured_batches(model, sequences)
        with silenced(), unquantized(trainable_layers(model).values()):
            silence_head_outliers(model, batches)  # as calibration will, which makes the head less sensitive
        options = self.candidates(model, batches)
        chosen = allocate_in_time(options, self._spare_bytes, _time_limits(self.tensors, self._spare_bytes))
        schemes = {pattern: scheme for each in chosen for pattern, scheme in each.schemes.items()}
        size = self._least + sum(each.extra_bytes(schemes[each.pattern]) for each in self.tensors)
        counts = Counter(schemes.values())
        listed = ", ".join(f"{counts[each]} in {each}" for each in _TYPES if each in counts)
        logger.info("The GGUF file will take %s, with its tensors mixed: %s.", megabytes(size), listed)
        return self._overrides | {pattern: each.grid.as_override() for pattern, each in schemes.items()}

    @torch.no_grad()
    def candidates(self, model: PreTrainedModel, batches: Sequence[Batch]) -> list[list[Candidate]]:
        """Each tensor's types, with the KL from its rounded weights and from llama.cpp's rounded inputs."""
        types: dict[Any, list[Scheme]] = {
            model.get_submodule(name): list(each.sizes) for each in self.tensors for name in each.measured
        }
        kl = kl_of_schemes(model, types, batches)
        projections = [layer for layer in types if not isinstance(layer, nn.Embedding)]
        for block_size in sorted({scheme.grid.block_size for scheme in _TYPES}):
            layers = [layer for layer in projections if layer.matrix.shape[1] % block_size == 0]
            added = kl_of_rounded_inputs(
                model, layers, leading(batches, _TOKENS_OF_ROUNDED_INPUTS), block_size
            )
            for layer in layers:
                for scheme in types[layer]:
                    kl[layer][scheme] += added[layer] if scheme.grid.block_size == block_size else 0
        return [
            _candidates(each, [kl[model.get_submodule(n)] for n in each.measured]) for each in self.tensors
        ]


def _time_limits(tensors: Sequence[_Tensor], spare_bytes: int) -> list[float]:
    """For a prompt and for a reply, a little over the time that a plain file of this size takes."""
    files = np.zeros((len(_PLAIN_FILES), 3))
    for tensor in tensors:
        schemes = {each.grid.name: each for each in tensor.sizes}
        for place, totals in enumerate(files):
            usual, fallback = _PLAIN_FILES[max(place, _PLAIN_HEAD) if tensor.is_head else place]
            scheme = schemes[usual if "q2_k" in schemes else fallback]
            totals += tensor.extra_bytes(scheme), *tensor.times(scheme)
    sizes, *times = files.T
    return [_ALLOWED_SLOWDOWN * float(np.interp(spare_bytes, sizes, each)) for each in times]


def _candidates(tensor: _Tensor, estimates: Sequence[Mapping[Scheme, float]]) -> list[Candidate]:
    share = len(estimates) / tensor.layers
    return [
        Candidate(
            {tensor.pattern: scheme},
            size,
            sum(each[scheme] for each in estimates) / share,
            tensor.times(scheme),
        )
        for scheme, size in tensor.sizes.items()
    ]


def _open_tensors(model: PreTrainedModel, plan: Plan, mixes_embeddings: bool) -> list[_Tensor]:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    tensors = []
    for names in layers_by_tensor(model, plan.schemes).values():
        owners = [name for name in names if name not in plan.tied_to]
        first, start = model.get_submodule(owners[0]), plan.schemes[owners[0]]
        # A table of positions is small, and stays as it starts.
        is_open = mixes_embeddings if first in tables else not isinstance(first, nn.Embedding)
        if is_open and plan.follow_bits.issuperset(owners) and start in _TYPES:
            rows, width = oriented(first, first.weight).shape
            fitting = (each for each in _TYPES if each.grid.fits(width))
            sizes = {each: len(owners) * tensor_bytes(each.grid, rows, width) for each in fitting}
            heads = [name for name in names if name in plan.tied_to]
            measured = heads or owners[:: -(-len(owners) // _MEASURED_EXPERTS)]
            called = model.config.num_experts_per_tok if len(owners) > 1 else first not in tables
            is_head = any(model.get_submodule(name) is tables[1] for name in names)
            products = called * rows * width, (called or is_head) * rows * width
            tensors.append(
                _Tensor(_glob(owners), measured, len(owners), sizes, start, products, is_head, rows)
            )
    return tensors


def _glob(names: Sequence[str]) -> str:
    """The names' common parts, with a star for an expert's number."""
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
