"""Mixed precision: spends a budget of bytes on the layers whose sensitivity repays it most."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from operator import mul
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.batches import Batch, collect
from hf_qat.calibration.hooks import input_groups
from hf_qat.calibration.sensitivity import kl_of_schemes
from hf_qat.calibration.stacks import run_without_head
from hf_qat.data.batching import calibration_batches
from hf_qat.data.sequences import Sequences
from hf_qat.errors import QATError
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import expected_bytes
from hf_qat.layers.trainable import trainable_layers
from hf_qat.log import logger
from hf_qat.targets.table import TARGETS, bit_widths

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_MEASURED_TOKENS = 8192
_TRUSTED_SHARE = 0.25
"""How much of the gain estimated for more bytes counts. Calibration mends much of the worst errors."""
_TRUSTED_GAIN = 0.95
"""A mixture takes bytes from some layers only if its KL is below this share of the requested schemes'."""
_HEADER_BYTES_PER_TENSOR = 112
_PRICE_RANGE = 1e6
_PRICE_ROUNDS = 4
Overrides = dict[str, dict[str, Any]]


class Candidate(NamedTuple):
    """One way to quantize a group of layers that servers fuse, with its bytes and the KL that it adds."""

    schemes: dict[str, Scheme]
    size: int
    kl: float
    times: Sequence[float] = ()
    """What it takes to run each kind of work, in any unit."""

    @classmethod
    def of(cls, schemes: dict[str, Scheme], shapes: Mapping[str, Sequence[int]], kl: float) -> "Candidate":
        return cls(schemes, sum(each.grid.stored_bytes(*shapes[name]) for name, each in schemes.items()), kl)


def allocate(
    options: Sequence[Sequence[Candidate]], spare_bytes: float, enough: float = -1
) -> list[Candidate]:
    """Chooses one of each group's candidates, for at most `spare_bytes` more than the smallest ones take.

    Greedily, it takes the upgrade that saves the most KL for each byte, until none fits or the total KL is
    down to `enough`.
    """
    chosen = [min(candidates, key=lambda each: each.size) for candidates in options]
    while math.fsum(each.kl for each in chosen) > enough:
        upgrades = [
            ((now.kl - then.kl) / extra, group, extra, place)
            for group, now in enumerate(chosen)
            for place, then in enumerate(options[group])
            if 0 < (extra := then.size - now.size) <= spare_bytes and then.kl < now.kl
        ]
        if not upgrades:
            break
        _, group, extra, place = max(upgrades)
        chosen[group] = options[group][place]
        spare_bytes -= extra
    return chosen


def allocate_in_time(
    options: Sequence[Sequence[Candidate]], spare_bytes: float, limits: Sequence[float]
) -> list[Candidate]:
    """`allocate`, keeping the total of each kind of time within its limit, or else as near to it as can be.

    The largest group, such as a head, would tip over at one price and leave much unspent, so each of its
    candidates is tried in turn.
    """
    if not options:
        return []
    largest = max(range(len(options)), key=lambda group: (options[group][0].size, options[group][0].times))
    smallest = min(each.size for each in options[largest])
    trials = [
        _allocate_at_prices([*options[:largest], [each], *options[largest + 1 :]], left, limits)
        for each in options[largest]
        if (left := spare_bytes + smallest - each.size) >= 0
    ]
    return min(
        trials,
        key=lambda chosen: (
            sum(max(0, _time(chosen, kind) - limit) for kind, limit in enumerate(limits)),
            sum(each.kl for each in chosen),
        ),
    )


def _allocate_at_prices(
    options: Sequence[Sequence[Candidate]], spare_bytes: float, limits: Sequence[float]
) -> list[Candidate]:
    """`allocate`, with a price in KL on each kind of time. They rise in turn until the limits are met."""
    prices = [0.0] * len(limits)

    def choose() -> list[Candidate]:
        priced = [
            [each._replace(kl=each.kl + sum(map(mul, prices, each.times))) for each in group]
            for group in options
        ]
        picks = allocate(priced, spare_bytes)
        return [own[group.index(pick)] for own, group, pick in zip(options, priced, picks, strict=True)]

    def is_slow(chosen: Sequence[Candidate], kind: int) -> bool:
        return _time(chosen, kind) > limits[kind]

    chosen = choose()
    for kind in _PRICE_ROUNDS * [*range(len(limits))]:
        if is_slow(chosen, kind):
            usual = sum(max(each.kl for each in group) for group in options) / limits[kind]
            low, high = max(prices[kind], usual / _PRICE_RANGE), usual * _PRICE_RANGE
            while high > 1.02 * low:
                prices[kind] = math.sqrt(low * high)
                low, high = (prices[kind], high) if is_slow(choose(), kind) else (low, prices[kind])
            prices[kind] = high
            if is_slow(chosen := choose(), kind):
                break
    return chosen


def _time(chosen: Sequence[Candidate], kind: int) -> float:
    return sum(each.times[kind] for each in chosen)


def parse_size(text: str, flag: str = "--max_size") -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([kmg]i?b|b)?\s*", text.lower())
    if not match:
        raise QATError(f"{flag} {text} is not a size: write 650MB, 650MiB, 1.5GB or a number of bytes.")
    return int(Decimal(match[1]) * _UNITS[match[2] or "b"])


def unreachable(text: str, least: int, hint: str) -> QATError:
    megabytes = math.ceil(least / 1e4) / 100
    return QATError(f"--max_size {text} cannot be reached: use at least {megabytes}MB{hint}.")


def measured_batches(model: PreTrainedModel, sequences: Sequences) -> list[Batch]:
    """This rank's share of the tokens on which sensitivity is measured."""
    own = calibration_batches(sequences, 1, _MEASURED_TOKENS, (ranks.index(), ranks.count()))
    return collect(model, own, _MEASURED_TOKENS)


class SizeLimit:
    """`--max_size`: chooses the scheme of every layer that `embedding_bits` and `overrides` leave open.

    It is made from the model's skeleton, so that a limit that cannot be met is refused before any long work.
    """

    def __init__(self, text: str, skeleton: PreTrainedModel, dtype: torch.dtype, request: QATConfig) -> None:
        limit, targets = parse_size(text), [TARGETS[name] for name in request.target]
        if (request.grid, request.bits, request.group_size) == (IntegerGrid.name, 8, "auto"):
            raise QATError("--bits 8 has no groups, which fewer bits need: add --group_size to --max_size.")
        plan = make_plan(skeleton, request)
        fixed = expert_parts(skeleton) if any(target.fuses_experts for target in targets) else ()
        self._widths = bit_widths(request.target, request.symmetric)
        self._free = {name for name in plan.follow_bits if skeleton.get_submodule(name) not in fixed}
        smallest = plan.schemes | {name: self._candidates(plan.schemes[name])[0] for name in self._free}
        tensors = [*skeleton.state_dict(), *(3 * [f"{name}.weight_zero_point" for name in smallest])]
        header = sum(len(name) + _HEADER_BYTES_PER_TENSOR for name in tensors)
        least = expected_bytes(skeleton, replace(plan, schemes=smallest), dtype) + header
        if least > limit:
            is_settled = request.embedding_bits or any(target.needs_float_embeddings for target in targets)
            hint = "" if is_settled else ", or add --embedding_bits 4"
            raise unreachable(text, least, hint)
        self._request, self._limit, self._spare_bytes = request, limit, limit - least

    @torch.no_grad()
    def fit(self, model: PreTrainedModel, sequences: Sequences, saved_bytes: int) -> Overrides:
        """The overrides to load the model with. As it is, `model` saves to `saved_bytes`."""
        requested, options = self._options(model, sequences)
        chosen = allocate(options, self._spare_bytes)
        takes_bytes = any(new.size < old.size for new, old in zip(chosen, requested, strict=True))
        needed = (_TRUSTED_GAIN if takes_bytes else 1) * sum(each.kl for each in requested)
        if saved_bytes <= self._limit and not sum(each.kl for each in chosen) < needed:
            logger.info(
                "INT%d fits --max_size, and no mixture that fits is clearly better.", self._request.bits
            )
            return self._request.overrides
        schemes = {name: scheme for each in chosen for name, scheme in each.schemes.items()}
        counts = sorted(Counter(scheme.grid.bits for scheme in schemes.values()).items())
        logger.info("To fit --max_size: %s.", ", ".join(f"{n} layers at {bits} bits" for bits, n in counts))
        overrides = dict(self._request.overrides)
        for name, scheme in schemes.items():
            if scheme != model.get_submodule(name).scheme:
                overrides[name] = overrides.get(name, {}) | scheme.grid.as_override()
        return overrides

    def _candidates(self, scheme: Scheme) -> list[Scheme]:
        """The schemes that a layer may take in the place of this one, smallest first."""
        if not (grids := scheme.grid.by_width()):
            raise QATError(
                f"--max_size mixes bit widths, and grid={scheme.grid.name!r} has only one: drop one of them, "
                "or use grid='gguf', which mixes llama.cpp's types."
            )
        return [replace(scheme, grid=grids[bits]) for bits in self._widths]

    def _options(
        self, model: PreTrainedModel, sequences: Sequences
    ) -> tuple[list[Candidate], list[list[Candidate]]]:
        """For each group of layers, the candidate that it was loaded with, and all its candidates."""
        names = {layer: name for name, layer in trainable_layers(model).items() if name in self._free}
        shapes = {name: layer.matrix.shape for layer, name in names.items()}
        batches = measured_batches(model, sequences)
        kl = kl_of_schemes(model, {layer: self._candidates(layer.scheme) for layer in names}, batches)
        # Servers fuse the layers that read one tensor, such as q, k and v, so those are chosen together.
        groups = input_groups(partial(run_without_head, model, batches[0]), names)
        called = {layer for group in groups for layer in group}
        requested, options = [], []
        for group in groups + [[layer] for layer in names if layer not in called]:
            loaded = {names[layer]: layer.scheme for layer in group}
            usual = Candidate.of(loaded, shapes, sum(kl[layer][layer.scheme] for layer in group))
            candidates = []
            for schemes in zip(*(kl[layer] for layer in group), strict=True):
                estimate = sum(kl[layer][scheme] for layer, scheme in zip(group, schemes, strict=True))
                each = Candidate.of(dict(zip(loaded, schemes, strict=True)), shapes, estimate)
                trust = _TRUSTED_SHARE if each.size > usual.size else 1
                candidates.append(each._replace(kl=usual.kl + trust * (estimate - usual.kl)))
            requested.append(usual)
            options.append(candidates)
        return requested, options
