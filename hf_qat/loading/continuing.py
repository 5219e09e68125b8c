"""The config with which a saved model is trained again: its own scheme, but for what the user asks."""

from collections import Counter
from typing import Any

from transformers import PreTrainedModel

from hf_qat.formats.manifest import Manifest
from hf_qat.grid import targets
from hf_qat.grid.scheme import PER_CHANNEL, STATIC
from hf_qat.layers.experts import split_experts
from hf_qat.layers.plan import NO_EMBEDDING_BITS
from hf_qat.layers.roles import matches
from hf_qat.loading.config import QATConfig

_SCHEME_FIELDS = (
    *("bits", "group_size", "symmetric", "embedding_bits", "conv_bits"),
    *("modules_to_not_convert", "overrides", "activations", "observer"),
)


def continuing(
    config: QATConfig, saved: Manifest, model: PreTrainedModel, remixes: bool = False
) -> QATConfig:
    """Like `make_plan`, it splits the fused experts of the `model` that is being loaded.

    With `remixes`, the bits of each layer are about to be chosen again, as `--max_size` does.
    """
    asked, settings = config.asked(), saved.settings
    kept = {name: settings[name] for name in _SCHEME_FIELDS if name in settings}
    has_new_bits = asked.get("bits", kept["bits"]) != kept["bits"]
    if (has_new_bits or remixes) and "max_size" in settings.get("recipe", {}):
        kept["overrides"] = settings["recipe"].get("overrides", {})  # without the earlier mixture
    if has_new_bits and kept["bits"] == 8:  # these suit 8-bit weights alone
        kept["activations"] = None
        if kept["group_size"] == PER_CHANNEL:
            kept["group_size"] = "auto"
    if (kept | asked)["activations"] != STATIC:
        kept.pop("observer")

    # Targets are not kept, but what they chose is, and a new one does not regroup trained codes.
    earlier, bits = settings.get("target", []), kept["bits"]
    steered, steers = (targets.group_sizes(each, bits) for each in (earlier, config.target))
    if kept["group_size"] == "auto" and "group_size" not in asked and steered != steers:
        kept |= _groups_as_saved(saved, kept["overrides"]) if steered or not has_new_bits else {}
    if kept["embedding_bits"] is None and NO_EMBEDDING_BITS not in saved.left_in_float.values():
        kept["embedding_bits"] = targets.embedding_bits(earlier)
    return config.replace(**kept | _patterns_that_match(kept, model) | asked)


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


def _groups_as_saved(saved: Manifest, overrides: dict[str, dict[str, Any]]) -> dict[str, Any]:
    sizes = {name: scheme.group_size for name, scheme in saved.schemes.items()}
    usual = Counter(sizes.values()).most_common(1)[0][0]
    others = {
        name: {**overrides.get(name, {}), "group_size": size} for name, size in sizes.items() if size != usual
    }
    return {"group_size": usual, "overrides": overrides | others}
