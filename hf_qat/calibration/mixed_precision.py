"""`--max_size`: the bits of each layer, chosen to fit a size."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial

import torch
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.allocation import Choice, allocate
from hf_qat.calibration.batches import Batch, collect
from hf_qat.calibration.probes import input_groups
from hf_qat.calibration.sensitivity import harm_by_bits
from hf_qat.calibration.stacks import run_without_head
from hf_qat.data.batching import calibration_batches
from hf_qat.data.cache import Rows
from hf_qat.errors import QATError
from hf_qat.grid.targets import bit_widths
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import expected_bytes, layer_bytes
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.loading.config import QATConfig
from hf_qat.log import logger

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_MEASURED_TOKENS = 8192
_TRUSTED_SHARE = 0.25
"""Of the gain estimated for more bits: folding and aiming mend the worst layers without them."""
_TRUSTED_GAIN = 0.95
"""A mixture takes bits from some layers only if its harm is below this share of one width's."""
_HEADER_BYTES_PER_TENSOR = 112


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([kmg]i?b|b)?\s*", text.lower())
    if not match:
        raise QATError(f"--max_size {text} is not a size: write 650MB, 650MiB, 1.5GB or a number of bytes.")
    return int(Decimal(match[1]) * _UNITS[match[2] or "b"])


class SizeLimit:
    """Chooses the bits of every layer that neither `embedding_bits` nor `overrides` gives bits to."""

    def __init__(self, text: str, skeleton: PreTrainedModel, dtype: torch.dtype, request: QATConfig) -> None:
        self._limit, self._request = parse_size(text), request
        if request.bits == 8 and request.group_size == "auto":
            raise QATError("--bits 8 has no groups, which fewer bits need: add --group_size to --max_size.")
        plan = make_plan(skeleton, request)
        self._bits = bit_widths(request.target, request.symmetric)
        is_served = "vllm" in request.target
        alike = expert_parts(skeleton) if is_served else ()  # vLLM fuses them
        self._free = {name for name in plan.follow_bits if skeleton.get_submodule(name) not in alike}
        smallest = {
            name: replace(scheme, bits=min(self._bits)) if name in self._free else scheme
            for name, scheme in plan.schemes.items()
        }
        tensors = [*skeleton.state_dict(), *(3 * [f"{name}.weight_zero_point" for name in smallest])]
        header = sum(len(name) + _HEADER_BYTES_PER_TENSOR for name in tensors)
        self._least = expected_bytes(skeleton, replace(plan, schemes=smallest), dtype) + header
        if self._least > self._limit:
            megabytes = math.ceil(self._least / 1e4) / 100
            hint = "" if request.embedding_bits or is_served else ", or add --embedding_bits 4"
            raise QATError(f"--max_size {text} cannot be reached: use at least {megabytes}MB{hint}.")

    def fit(self, model: PreTrainedModel, rows: Rows, saved_bytes: int) -> QATConfig | None:
        """The config to load instead. None if `model`, which saves to `saved_bytes`, is the one to train."""
        names = {layer: name for name, layer in trainable_layers(model).items() if name in self._free}
        own = calibration_batches(rows, 1, _MEASURED_TOKENS, (ranks.index(), ranks.count()))
        batches = collect(model, own, _MEASURED_TOKENS)
        harm = harm_by_bits(model, list(names), batches)
        groups = _fused_groups(model, list(names), batches[0])
        options = [_choices(group, harm, self._bits, self._request.bits) for group in groups]
        chosen = allocate(
            options, self._limit - self._least + sum(each[min(self._bits)].size for each in options)
        )
        mixed = sum(each[bits].harm for each, bits in zip(options, chosen, strict=True))
        uniform = sum(each[self._request.bits].harm for each in options)
        needed = _TRUSTED_GAIN * uniform if any(bits < self._request.bits for bits in chosen) else uniform
        if saved_bytes <= self._limit and not mixed < needed:
            logger.info(
                "INT%d fits --max_size, and no mixture that fits is clearly better.", self._request.bits
            )
            return None

        overrides = {
            names[layer]: {"bits": bits, "group_size": layer.scheme.group_size}
            for group, bits in zip(groups, chosen, strict=True)
            for layer in group
            if bits != layer.scheme.bits
        }
        counts = Counter(bits for group, bits in zip(groups, chosen, strict=True) for _ in group)
        logger.info(
            "To fit --max_size: %s.", ", ".join(f"{n} layers at {b} bits" for b, n in sorted(counts.items()))
        )
        given = self._request.overrides
        merged = {name: {**given.get(name, {}), **override} for name, override in overrides.items()}
        return self._request.replace(overrides={**given, **merged})


def _choices(
    group: list[TrainableLayer],
    harm: Mapping[TrainableLayer, Mapping[int, float]],
    widths: Sequence[int],
    usual_bits: int,
) -> dict[int, Choice]:
    estimates = {bits: sum(harm[layer][bits] for layer in group) for bits in widths}
    usual, choices = estimates[usual_bits], {}
    for bits, estimate in estimates.items():
        trusted = usual + (_TRUSTED_SHARE if bits > usual_bits else 1) * (estimate - usual)
        choices[bits] = Choice(sum(_bytes(layer, bits) for layer in group), trusted)
    return choices


def _bytes(layer: TrainableLayer, bits: int) -> int:
    rows, width = layer.matrix.shape
    return layer_bytes(rows, width, replace(layer.scheme, bits=bits))


@torch.no_grad()
def _fused_groups(
    model: PreTrainedModel, layers: list[TrainableLayer], batch: Batch
) -> list[list[TrainableLayer]]:
    """Servers fuse the layers that read one tensor, such as q, k and v, so those get the same bits."""
    groups = input_groups(partial(run_without_head, model, batch), layers)
    called = {layer for group in groups for layer in group}
    return groups + [[layer] for layer in layers if layer not in called]
