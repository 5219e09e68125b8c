"""Decides which module gets which scheme. It needs shapes only, so it runs before any weight is read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.activations import DYNAMIC, DYNAMIC_V1
from hf_qat.grids.grid import PER_CHANNEL, Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme, require_agreement
from hf_qat.layers.base import CONVOLUTIONS, PROJECTIONS, STOCK_TYPES, oriented
from hf_qat.layers.experts import split_experts
from hf_qat.layers.roles import NAMED, OPTIONAL, bare_matrices, float_roles, matches

NO_EMBEDDING_BITS = "embedding or head, and embedding_bits is not set"
_PLAIN_FORWARDS = tuple(kind.forward for kind in PROJECTIONS)
_AUTO_GROUP_SIZES = {2: (64, 32), 3: (128, 64, 32), 4: (128, 64, 32), 8: ()}


@dataclass(frozen=True)
class TargetDefaults:
    """What the named targets choose for the settings that the user leaves open."""

    group_sizes: tuple[int, ...] | None = None
    """The candidates for `group_size="auto"`, best first. None leaves the usual ones."""
    embedding_bits: int | None = None


class Request(Protocol):
    """The fields of `QATConfig` that a plan follows."""

    grid: str
    bits: int
    group_size: int | str
    symmetric: bool
    embedding_bits: int | None
    conv_bits: int | None
    activations: str | None
    modules_to_not_convert: list[str]
    overrides: dict[str, dict[str, Any]]

    def target_defaults(self, model_type: str | None = None) -> TargetDefaults: ...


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
            defaults = request.target_defaults(None if owner in stored else model.config.model_type)
            bits = (request.embedding_bits or defaults.embedding_bits) if is_table else request.bits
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
    grouped = {width for name, width in widths.items() if not isinstance(modules[name], CONVOLUTIONS)}
    sizes = request.target_defaults().group_sizes
    by_owner = {
        name: Scheme(_grid(name, chosen, widths[name], grouped, sizes), chosen["activations"])
        for name, chosen in options.items()
    }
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
    return any(
        matches(name, each) and given.keys() & {"bits", "grid"} for each, given in request.overrides.items()
    )


def _options(names: list[str], request: Request, bits: int | None, is_table: bool) -> dict[str, Any]:
    """Later overrides win. One that names either side of a tie applies to both."""
    options = {"bits": bits, "group_size": request.group_size, "symmetric": request.symmetric}
    options |= {"grid": IntegerGrid.name if is_table else request.grid, "follows_bits": not is_table}
    options["activations"] = None if is_table else request.activations
    for pattern, override in request.overrides.items():
        if bits is not None and any(matches(name, pattern) for name in names):
            options = _overridden(options, override, pattern)
    return options


def _conv_options(name: str, request: Request) -> dict[str, Any]:
    """Integers are always per output channel. An override with bits or a grid opts a convolution in."""
    options: dict[str, Any] = {"grid": IntegerGrid.name, "bits": request.conv_bits, "follows_bits": False}
    options["symmetric"] = request.symmetric
    for pattern, override in request.overrides.items():
        options = _overridden(options, override, pattern) if matches(name, pattern) else options
    return {**options, "group_size": PER_CHANNEL, "activations": None}


def _overridden(options: dict[str, Any], override: dict[str, Any], pattern: str) -> dict[str, Any]:
    """An override that gives bits, and no grid, means the integer grid."""
    grid = override.get("grid", IntegerGrid.name if "bits" in override else options["grid"])
    require_agreement(grid, override, f"overrides[{pattern!r}].")
    follows_bits = options["follows_bits"] and not override.keys() & {"bits", "grid"}
    bits = {"bits": NAMED_GRIDS[grid].bits} if grid in NAMED_GRIDS else {}
    return {**options, **override, **bits, "grid": grid, "follows_bits": follows_bits}


def _grid(
    name: str, options: dict[str, Any], width: int, widths: set[int], steered: tuple[int, ...] | None
) -> Grid:
    """`widths` are those of all layers that may have groups, and `steered` the targets' group sizes."""
    if (named := NAMED_GRIDS.get(options["grid"])) is not None:
        if not named.fits(width):
            others = [grid.name for grid in NAMED_GRIDS.values() if all(map(grid.fits, {width, *widths}))]
            raise QATError(
                f"The blocks of {named.block_size} in grid={named.name!r} do not divide the {width} inputs "
                f"of {name}: use grid={' or '.join(map(repr, [*others, IntegerGrid.name]))}, for the model "
                "or in overrides."
            )
        return named
    group_size = options["group_size"]
    if group_size == "auto":
        # A width that no group divides goes per channel, and does not drag the others with it.
        groupable = [each for each in widths if each % 32 == 0]
        sizes = _AUTO_GROUP_SIZES[options["bits"]] if steered is None else steered
        sizes = sizes if width in groupable else ()
        group_size = next((s for s in sizes if all(each % s == 0 for each in groupable)), PER_CHANNEL)
    grid = IntegerGrid(options["bits"], group_size, options["symmetric"])
    if not grid.fits(width):
        fitting = [str(size) for size in (16, 32, 64, 128, 256) if all(each % size == 0 for each in widths)]
        raise QATError(
            f"group_size={group_size} does not divide the {width} inputs of {name}: "
            f"use {', '.join([*fitting, '-1 (per channel)'])} or 'auto'."
        )
    return grid
