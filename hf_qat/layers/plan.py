"""Decides which module gets which scheme. It needs shapes only, so it runs before any weight is read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.activations import DYNAMIC, DYNAMIC_V1, FP4
from hf_qat.grids.grid import PER_CHANNEL, Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import (
    FP4_GRIDS,
    GGML_GRIDS,
    MIXED,
    NAMED_GRIDS,
    Scheme,
    require_agreement,
    require_fp4_weights,
)
from hf_qat.layers.base import CONVOLUTIONS, PROJECTIONS, STOCK_TYPES, oriented
from hf_qat.layers.experts import split_experts
from hf_qat.layers.roles import NAMED, OTHER_MODALITY, bare_matrices, float_roles, matches

NO_EMBEDDING_BITS = "embedding or head, and embedding_bits is not set"
_PLAIN_FORWARDS = tuple(kind.forward for kind in PROJECTIONS)
_AUTO_GROUP_SIZES = {2: (64, 32), **dict.fromkeys((3, 4, 5, 6), (128, 64, 32)), 8: ()}
_UNMEASURED_MIX = {4: NAMED_GRIDS["iq4_nl"], 5: NAMED_GRIDS["q5_0"], 8: NAMED_GRIDS["q8_0"]}
"""By bits, the types of `grid="gguf"` until sensitivity is measured. Their small blocks suit any model."""


@dataclass(frozen=True)
class TargetDefaults:
    """What the named targets choose for the settings that the user leaves open."""

    group_sizes: tuple[int, ...] | None = None
    """The candidates for `group_size="auto"`, best first. None leaves the usual ones."""
    embedding_bits: int | None = None
    signed_scales: bool = False
    has_float_head: bool = False
    """Whether the target would store a quantized head in float anyway, which outranks others' wishes."""


class Request(Protocol):
    """The fields of `QATConfig` that a plan follows."""

    grid: str
    bits: int
    group_size: int | str
    symmetric: bool
    signed_scales: bool | str
    embedding_bits: int | None
    conv_bits: int | None
    activations: str | None
    modules_to_not_convert: list[str]
    overrides: dict[str, dict[str, Any]]

    def target_defaults(self, model_type: str | None = None) -> TargetDefaults: ...


@dataclass(frozen=True)
class Plan:
    """How each matrix of a model is quantized, or why it is not."""

    schemes: dict[str, Scheme]
    """The scheme of each quantized module, by name. Both sides of a tie are here."""
    tied_to: dict[str, str]
    """Quantized modules that use another's weight."""
    left_in_float: dict[str, str]
    """The reason, for each matrix that is not quantized."""
    follow_bits: frozenset[str] = frozenset()
    """The layers that follow the config's `grid` and `bits`, and so are open to mixed precision."""


def make_plan(model: PreTrainedModel, request: Request, stored: Mapping[str, Scheme] | None = None) -> Plan:
    """Plans a model's quantization. It splits fused experts in place, and names the layers that they become.

    `stored` has the schemes of a saved model that is opened again. They outrank defaults that have changed.
    """
    stored = stored or {}
    require_fp4_weights(request.grid, request.activations)
    split_experts(model)
    modules = {name: module for name, module in model.named_modules() if isinstance(module, STOCK_TYPES)}
    every_name = [name for name, _ in model.named_modules()]
    _require_matches("modules_to_not_convert", request.modules_to_not_convert, every_name)
    _require_matches("overrides", request.overrides, list(modules))

    ties = ([key.removesuffix(".weight") for key in pair] for pair in model.all_tied_weights_keys.items())
    tied_to = {user: owner for user, owner in ties if user in modules and owner in modules}
    families = defaultdict(list)
    for name in modules:
        families[tied_to.get(name, name)].append(name)

    left_in_float = bare_matrices(model, request.modules_to_not_convert)
    roles = float_roles(model)
    options = {}
    for owner, names in families.items():
        chosen = _options(model, names, request, None if owner in stored else model.config.model_type)
        if chosen["activations"] == DYNAMIC and owner in stored and stored[owner].activations == DYNAMIC_V1:
            chosen["activations"] = DYNAMIC_V1
        if type(modules[owner]).forward not in _PLAIN_FORWARDS:  # its own code would not round its inputs
            chosen["activations"] = None
        if chosen["activations"] == FP4 and chosen["grid"] not in FP4_GRIDS:  # an override took it off FP4
            chosen["activations"] = None
        if any(matches(name, pattern) for name in names for pattern in request.modules_to_not_convert):
            left_in_float |= dict.fromkeys(names, NAMED)
        elif chosen["bits"] is None and isinstance(modules[owner], CONVOLUTIONS):
            left_in_float |= dict.fromkeys(names, "convolution, and conv_bits is not set")
        elif chosen["bits"] is None:
            left_in_float |= dict.fromkeys(names, NO_EMBEDDING_BITS)
        elif owner in roles and not (roles[owner] == OTHER_MODALITY and _is_given_bits(owner, request)):
            left_in_float |= dict.fromkeys(names, roles[owner])
        else:
            options[owner] = chosen

    if not options:
        raise QATError("No layer is left to quantize: shorten modules_to_not_convert, or set conv_bits.")
    widths = {name: oriented(modules[name], modules[name].weight).shape[1] for name in options}
    grouped = {width for name, width in widths.items() if not isinstance(modules[name], CONVOLUTIONS)}
    sizes = request.target_defaults().group_sizes
    by_owner = {}
    for name, chosen in options.items():
        grid = _with_signs(_grid(name, chosen, widths[name], grouped, sizes), request, stored.get(name))
        by_owner[name] = Scheme(grid, chosen["activations"])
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


def _require_matches(field: str, patterns: Iterable[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise QATError(
                f"{field} has {pattern!r}, which matches no module: use a whole name or a glob, "
                f"such as {names[len(names) // 2]!r}."
            )


def _is_given_bits(name: str, request: Request) -> bool:
    return any(
        matches(name, each) and given.keys() & {"bits", "grid"} for each, given in request.overrides.items()
    )


def _options(
    model: PreTrainedModel, names: list[str], request: Request, model_type: str | None
) -> dict[str, Any]:
    """The settings for the layers of these names, which share one weight. Bits of None leave it in float."""
    members = [model.get_submodule(name) for name in names]
    usual: dict[str, Any] = {"grid": IntegerGrid.name, "activations": None, "follows_bits": False}
    usual |= {"group_size": request.group_size, "symmetric": request.symmetric}
    if isinstance(members[0], CONVOLUTIONS):  # an override with bits or a grid opts one in
        return _overridden(usual | {"bits": request.conv_bits}, names, request) | {"group_size": PER_CHANNEL}
    if any(isinstance(each, nn.Embedding) or each is model.get_output_embeddings() for each in members):
        usual["bits"] = request.embedding_bits or request.target_defaults(model_type).embedding_bits
        if request.grid == MIXED:
            usual |= {"grid": MIXED, "follows_bits": True}
        return _overridden(usual, names, request) if usual["bits"] else usual
    usual |= {"grid": request.grid, "bits": request.bits, "activations": request.activations}
    return _overridden(usual | {"follows_bits": True}, names, request)


def _overridden(options: dict[str, Any], names: list[str], request: Request) -> dict[str, Any]:
    """Applies the overrides that match any of the names, in order. Bits without a grid mean integers."""
    for pattern, override in request.overrides.items():
        if any(matches(name, pattern) for name in names):
            means_integers = "bits" in override or (override and options["grid"] == MIXED)
            grid = override.get("grid", IntegerGrid.name if means_integers else options["grid"])
            require_agreement(grid, override, f"overrides[{pattern!r}].")
            follows_bits = options["follows_bits"] and not (means_integers or "grid" in override)
            bits = {"bits": NAMED_GRIDS[grid].bits} if grid in NAMED_GRIDS else {}
            options = {**options, **override, **bits, "grid": grid, "follows_bits": follows_bits}
    return options


def _with_signs(grid: Grid, request: Request, stored: Scheme | None) -> Grid:
    """Settles `signed_scales`. Under "auto" a layer keeps its stored kind, unless its grid changes anyway."""
    if not (isinstance(grid, IntegerGrid) and grid.symmetric):
        return grid
    signed = replace(grid, signed_scales=True)
    if request.signed_scales != "auto":
        return signed if request.signed_scales else grid
    if stored is not None and stored.grid in (grid, signed):
        return stored.grid
    return signed if request.target_defaults().signed_scales else grid


def _grid(
    name: str, options: dict[str, Any], width: int, widths: set[int], steered: tuple[int, ...] | None
) -> Grid:
    """A layer's grid. `widths` are those of all grouped layers, and `steered` the targets' group sizes."""
    if options["grid"] == MIXED and (start := _UNMEASURED_MIX.get(options["bits"])) and start.fits(width):
        return start
    if (named := NAMED_GRIDS.get(options["grid"])) is not None:
        if not named.fits(width):
            raise QATError(
                f"The blocks of {named.block_size} in grid={named.name!r} do not divide the {width} inputs "
                f"of {name}: use {_nearest_fitting(named, {width, *widths})}."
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
        dividing = [str(size) for size in (16, 32, 64, 128, 256) if all(each % size == 0 for each in widths)]
        raise QATError(
            f"group_size={group_size} does not divide the {width} inputs of {name}: "
            f"use {', '.join([*dividing, '-1 (per channel)'])} or 'auto'."
        )
    return grid


def _nearest_fitting(grid: Grid, widths: set[int]) -> str:
    """Names the grid for the same runtime that fits all the widths, and is closest in bits."""
    is_ggml = grid.name in GGML_GRIDS
    related = (each for each in NAMED_GRIDS.values() if (each.name in GGML_GRIDS) == is_ggml)
    if not (fitting := [each for each in related if all(map(each.fits, widths))]):
        return f"grid={IntegerGrid.name!r}, for the model or in overrides"
    nearest = min(fitting, key=lambda each: abs(each.bits - grid.bits))
    mix = f", or grid={MIXED!r}, which mixes the types that each width allows" * is_ggml
    return f"grid={nearest.name!r}, for the model or in overrides{mix}"
