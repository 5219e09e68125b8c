"""What has happened to a model since its float ancestor, which decides who may teach it.

The facts are kept in the manifest's settings, and each is absent unless it is known to hold.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.layers.base import find_layers
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.source import Source

FINE_TUNED = "fine_tuned"
"""The weights have learned data."""
FOLLOWS_ANCESTOR = "follows_ancestor"
"""The model was only ever calibrated and distilled towards its float ancestor."""
CONTINUED_FROM = "continued_from"
"""The names of the quantized models that it came through, oldest first."""
ADAPTED = "adapted"
"""The model holds an adapter that its float ancestor lacks."""
LINEAGE = (FINE_TUNED, FOLLOWS_ANCESTOR, CONTINUED_FROM)


def is_fine_tuned(manifest: Manifest) -> bool:
    """Whether the weights have learned data, in this run or in one that it continued."""
    settings = manifest.settings
    if settings.keys() & set(LINEAGE):
        return FINE_TUNED in settings
    # The first release recorded no lineage, but its recipe recorded the flags.
    return settings.get("recipe", {}).get("objective") == "finetune"


def follows_ancestor(manifest: Manifest) -> bool:
    """Whether distilling towards the float ancestor would undo nothing."""
    settings = manifest.settings
    if ADAPTED in settings:
        return False
    if settings.keys() & set(LINEAGE):
        return FOLLOWS_ANCESTOR in settings
    return "recipe" in settings and "teacher" not in settings["recipe"] and not is_fine_tuned(manifest)


def default_teacher(source: Source) -> Source:
    """The float ancestor, if it is at hand and would undo nothing. Otherwise the model as it was saved."""
    if source.manifest is not None and follows_ancestor(source.manifest):
        with suppress(QATError):
            return source.float_source()
    return source


def inherited_lineage(source: Source) -> dict[str, Any]:
    """The settings with which a model starts that is loaded from `source` for training."""
    if (saved := source.manifest) is None:
        return {FOLLOWS_ANCESTOR: True}
    names = list(saved.settings.get(CONTINUED_FROM, []))
    if saved.layout != "checkpoint" and source.folder is not None:
        names.append(source.name if source.is_on_hub else source.folder.resolve().name)
    facts = {FINE_TUNED: is_fine_tuned(saved), FOLLOWS_ANCESTOR: follows_ancestor(saved)}
    return {key: value for key, value in {**facts, CONTINUED_FROM: names}.items() if value}


def note_training(model: PreTrainedModel, learns_data: bool, has_other_teacher: bool = False) -> None:
    """Records in the lineage what the model is about to learn. Call it first, so that checkpoints have it."""
    model.hf_quantizer.training_is_noted = True
    model.hf_quantizer.has_learned_data |= learns_data
    if learns_data or has_other_teacher:
        _leave_ancestor(model, {FINE_TUNED: True} if learns_data else {})


def note_own_loop(model: PreTrainedModel) -> None:
    """Records training by a user's own loop, whose aim is unknown. Call it before each save."""
    layers = find_layers(model, TrainableLayer).values()
    if not model.hf_quantizer.training_is_noted and any(layer.may_have_learned for layer in layers):
        _leave_ancestor(model, {})


def _leave_ancestor(model: PreTrainedModel, facts: dict[str, Any]) -> None:
    manifest = model.hf_quantizer.manifest
    kept = {key: value for key, value in manifest.settings.items() if key != FOLLOWS_ANCESTOR}
    model.hf_quantizer.manifest = replace(manifest, settings=kept | facts)
