"""The config with which a saved model is trained again: its own scheme, but for what the user asks."""

from collections import Counter
from typing import Any

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.activations import FP4, STATIC
from hf_qat.grids.grid import PER_CHANNEL
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import FP4_GRIDS, MIXED, require_agreement
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.layers.experts import split_experts
from hf_qat.layers.plan import NO_EMBEDDING_BITS
from hf_qat.layers.roles import matches
from hf_qat.serialization.manifest import Manifest
from hf_qat.targets.table import defaults_for

_INTEGER_FIELDS = ("bits", "group_size", "symmetric", "signed_scales")
_SCHEME_FIELDS = (
    *(*_INTEGER_FIELDS, "embedding_bits", "conv_bits"),
    *("modules_to_not_convert", "overrides", "activations", "observer"),
)


def continuing(
    config: QATConfig, saved: Manifest, model: PreTrainedModel, remixes: bool = False
) -> QATConfig:
    """Completes the user's config with the saved model's settings. It splits `model`'s fused experts.

    With `remixes`, the bits of each layer are about to be chosen again, as `--max_size` does.
    """
    asked, settings = config.asked(), saved.settings
    kept = {name: settings[name] for name in _SCHEME_FIELDS if name in settings}
    kept["grid"] = _grid(asked, saved_grid := settings.get("grid", IntegerGrid.name))
    has_new_bits = (kept["grid"], asked.get("bits", kept["bits"])) != (saved_grid, kept["bits"])
    if has_new_bits and config.grid == MIXED:  # no trained code is left to keep from the target's default
        kept["grid"] = MIXED
    recipe = settings.get("recipe", {})
    if (has_new_bits or remixes) and ("max_size" in recipe or (recipe and saved_grid == MIXED)):
        kept["overrides"] = recipe.get("overrides", {})  # without the earlier mixture
    if has_new_bits and kept["bits"] == 8:  # these suit 8-bit weights alone
        kept["activations"] = None
        if kept["group_size"] == PER_CHANNEL:
            kept["group_size"] = "auto"
    if kept["grid"] != saved_grid:  # what shaped the earlier grid says nothing of this one
        kept |= {name: getattr(config, name) for name in _INTEGER_FIELDS}
        kept["overrides"] = {
            name: each for name, each in kept["overrides"].items() if each.keys() & {"bits", "grid"}
        }
    if kept["activations"] == FP4 and kept["grid"] not in FP4_GRIDS:
        kept["activations"] = None
    if (kept | asked)["activations"] != STATIC:
        kept.pop("observer")
    if asked.get("signed_scales") is True:  # each of these two excludes the other
        kept["symmetric"] = True
    if asked.get("symmetric") is False:
        kept.pop("signed_scales", None)

    # Targets are not kept, but what they chose is, and a new one does not regroup trained codes.
    earlier = defaults_for(settings.get("target", []))
    is_regrouped = (
        kept["group_size"] == "auto" and earlier.group_sizes != config.target_defaults().group_sizes
    )
    if is_regrouped and "group_size" not in asked and kept["grid"] == saved_grid:
        kept |= _groups_as_saved(saved, kept) if earlier.group_sizes or not has_new_bits else {}
    if (saved_grid, kept["grid"]) == (MIXED, IntegerGrid.name) and is_regrouped and earlier.group_sizes:
        kept["group_size"] = earlier.group_sizes[0]
    if kept["embedding_bits"] is None and NO_EMBEDDING_BITS not in saved.left_in_float.values():
        kept["embedding_bits"] = earlier.embedding_bits
    return config.replace(**kept | _patterns_that_match(kept, model) | asked)


def _grid(asked: dict[str, Any], saved: str) -> str:
    """Bits or groups that the saved grid does not have ask for the integer one."""
    try:
        require_agreement(saved, asked)
    except QATError:
        saved = IntegerGrid.name
    return asked.get("grid", saved)


def _patterns_that_match(kept: dict[str, Any], model: PreTrainedModel) -> dict[str, Any]:
    """Under another class, the model may lack a head or a tower that the saved patterns name."""
    split_experts(model)
    names = [name for name, _ in model.named_modules()]

    def is_there(pattern: str) -> bool:
        return any(matches(name, pattern) for name in names)

    return {
        "modules_to_not_convert": list(filter(is_there, kept["modules_to_not_convert"])),
        "overrides": {pattern: each for pattern, each in kept["overrides"].items() if is_there(pattern)},
    }


def _groups_as_saved(saved: Manifest, kept: dict[str, Any]) -> dict[str, Any]:
    """The settings that spell out the group size of each layer on the integer grid."""
    grids = {name: scheme.grid for name, scheme in saved.schemes.items()}
    sizes = {name: grid.group_size for name, grid in grids.items() if isinstance(grid, IntegerGrid)}
    is_integer, overrides = kept["grid"] == IntegerGrid.name and sizes, kept["overrides"]
    usual = Counter(sizes.values()).most_common(1)[0][0] if is_integer else "auto"
    others = {
        name: {**overrides.get(name, {}), "group_size": size} for name, size in sizes.items() if size != usual
    }
    return {"group_size": usual, "overrides": overrides | others}
