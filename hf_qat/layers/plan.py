"""Decides which module gets which scheme. It needs shapes only, so it runs before any weight is read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grid import targets
from hf_qat.grid.activations import DYNAMIC_V1
from hf_qat.grid.scheme import DYNAMIC, PER_CHANNEL, Scheme
from hf_qat.layers.base import CONVOLUTIONS, PROJECTIONS, STOCK_TYPES, oriented
from hf_qat.layers.experts import split_experts
from hf_qat.layers.roles import NAMED, OPTIONAL, bare_matrices, float_roles, matches

NO_EMBEDDING_BITS = "embedding or head, and embedding_bits is not set"
_PLAIN_FORWARDS = tuple(kind.forward for kind in PROJECTIONS)
_AUTO_GROUP_SIZES = {2: (64, 32), 3: (128, 64, 32), 4: (128, 64, 32), 8: ()}


class Request(Protocol):
    """The fields of `QATConfig` that a plan follows."""

    bits: int
    group_size: int | str
    symmetric: bool
    embedding_bits: int | None
    conv_bits: int | None
    activations: str | None
    target: list[str]
    modules_to_not_convert: list[str]
    overrides: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Plan:
    schemes: dict[str, Scheme]
    """By module name. Both sides of a tie are here."""
    tied_to: dict[str, str]
    """Quantized modules that use another's weight."""
    left_in_float: dict[str, str]
    """The reason, for each matrix that is not quantized."""
    follow_bits: frozenset[str] = frozenset()
    """The layers whose bits are the config's `bits`, not its `embedding_bits` or an override's."""


def make_plan(model: PreTrainedModel, request: Request, stored: Mapping[str, Scheme] | None = None) -> Plan:
    """It first splits the model's fused experts, in place: the plan names the layers that they become.

    `stored` has the schemes of a saved model that is opened again. They outrank defaults that have changed.
    """
    stored = stored or {}
    split_experts(model)
    modules = {name: module for name, module in model.named_modules() if isinstance(module, STOCK_TYPES)}
    every_name = [name for name, _ in model.named_modules()]
    _require_matches("modules_to_not_convert", request.modules_to_not_convert, every_name)
    _require_matches("overrides", request.overrides, modules)

    tied_to = {user: owner for user, owner in _weight_ties(model).items() if {user, owner} <= set(modules)}
    families = defaultdict(list)
    for name in modules:
        families[tied_to.get(name, name)].append(name)

    left_in_float = bare_matrices(model, request.modules_to_not_convert)
    roles = float_roles(model)
    options = {}
    for owner, names in families.items():
        members = [modules[name] for name in names]
        is_table = any(isinstance(m, nn.Embedding) or m is model.get_output_embeddings() for m in members)
        is_convolution = isinstance(modules[owner], CONVOLUTIONS)
        if is_convolution:
            chosen = _conv_options(owner, request)
        else:
            bits = _table_bits(model, request, owner in stored) if is_table else request.bits
            chosen = _options(names, request, bits, is_table)
        if chosen["activations"] == DYNAMIC and owner in stored and stored[owner].activations == DYNAMIC_V1:
            chosen["activations"] = DYNAMIC_V1
        if type(modules[owner]).forward not in _PLAIN_FORWARDS:  # its own code would not round its inputs
            chosen["activations"] = None
        if any(matches(name, pattern) for name in names for pattern in request.modules_to_not_convert):
            left_in_float |= dict.fromkeys(names, NAMED)
        elif chosen["bits"] is None and is_convolution:
            left_in_float |= dict.fromkeys(names, "convolution, and conv_bits is not set")
        elif chosen["bits"] is None:
            left_in_float |= dict.fromkeys(names, NO_EMBEDDING_BITS)
        elif owner in roles and not (roles[owner] in OPTIONAL and _is_given_bits(owner, request)):
            left_in_float |= dict.fromkeys(names, roles[owner])
        else:
            options[owner] = chosen

    if not options:
        raise QATError("No layer is left to quantize: shorten modules_to_not_convert, or set conv_bits.")
    widths = {name: oriented(modules[name], modules[name].weight).shape[1] for name in options}
    widths = {name: width for name, width in widths.items() if not isinstance(modules[name], CONVOLUTIONS)}
    by_owner = {name: _scheme(name, chosen, widths, request.target) for name, chosen in options.items()}
    schemes = {name: by_owner[tied_to.get(name, name)] for name in modules if name not in left_in_float}
    for pattern in request.overrides:
        if not any(matches(name, pattern) for name in schemes):
            name = next(name for name in modules if matches(name, pattern))
            raise QATError(
                f"overrides has {pattern!r}, which matches only layers left in float, such as {name} "
                f"({left_in_float[name]}): remove it, or quantize those layers."
            )
    tied_to = {user: owner for user, owner in tied_to.items() if user in schemes}
    follow_bits = frozenset(name for name, chosen in options.items() if chosen["follows_bits"])
    return Plan(schemes, tied_to, left_in_float, follow_bits)


def _require_matches(field: str, patterns: Iterable[str], names: Iterable[str]) -> None:
    names = list(names)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise QATError(
                f"{field} has {pattern!r}, which matches no module: use a whole name or a glob, "
                f"such as {names[len(names) // 2]!r}."
            )


def _weight_ties(model: PreTrainedModel) -> dict[str, str]:
    return {
        user.removesuffix(".weight"): owner.removesuffix(".weight")
        for user, owner in model.all_tied_weights_keys.items()
    }


def _is_given_bits(name: str, request: Request) -> bool:
    return any(matches(name, pattern) and "bits" in given for pattern, given in request.overrides.items())


def _table_bits(model: PreTrainedModel, request: Request, is_stored: bool) -> int | None:
    suits_target = is_stored or not targets.rounds_head_badly(model.config.model_type)
    return request.embedding_bits or (targets.embedding_bits(request.target) if suits_target else None)


def _options(names: list[str], request: Request, bits: int | None, is_table: bool) -> dict[str, Any]:
    """Later overrides win. One that names either side of a tie applies to both."""
    options = {"bits": bits, "group_size": request.group_size, "symmetric": request.symmetric}
    options |= {"follows_bits": not is_table, "activations": None if is_table else request.activations}
    for pattern, override in request.overrides.items():
        if bits is not None and any(matches(name, pattern) for name in names):
            options |= {**override, "follows_bits": options["follows_bits"] and "bits" not in override}
    return options


def _conv_options(name: str, request: Request) -> dict[str, Any]:
    """Always per output channel. An override that gives bits opts a convolution in too."""
    options: dict[str, Any] = {"bits": request.conv_bits, "symmetric": request.symmetric}
    for pattern, override in request.overrides.items():
        options |= override if matches(name, pattern) else {}
    return {**options, "group_size": PER_CHANNEL, "follows_bits": False, "activations": None}


def _scheme(name: str, options: dict[str, Any], widths: dict[str, int], target: list[str]) -> Scheme:
    group_size = options["group_size"]
    if group_size == "auto":
        # A width that no group divides goes per channel, and does not drag the others with it.
        groupable = [width for width in widths.values() if width % 32 == 0]
        steered = targets.group_sizes(target, options["bits"])
        sizes = _AUTO_GROUP_SIZES[options["bits"]] if steered is None else steered
        sizes = sizes if widths[name] in groupable else ()
        group_size = next((s for s in sizes if all(width % s == 0 for width in groupable)), PER_CHANNEL)
    scheme = Scheme(options["bits"], group_size, options["symmetric"], options["activations"])
    if group_size != PER_CHANNEL and not scheme.fits(widths[name]):
        fitting = [
            str(size) for size in (16, 32, 64, 128, 256) if all(w % size == 0 for w in widths.values())
        ]
        raise QATError(
            f"group_size={group_size} does not divide the {widths[name]} inputs of {name}: "
            f"use {', '.join([*fitting, '-1 (per channel)'])} or 'auto'."
        )
    return scheme
