"""What becomes of each tensor of a source. It is noted on loading: the source may be gone by the save."""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.layers.shards import stock_class
from hf_qat.serialization.classes import skeleton_of
from hf_qat.serialization.names import KeyMap, Place, layer_of
from hf_qat.serialization.source import Source
from hf_qat.serialization.tensors import LAYER_MARKS
from hf_qat.serialization.weight_files import WeightFiles

MASK = "a causal mask, which the model computes"
NOT_ASKED_FOR = "part of the source's architecture, but not of the class and config that it was loaded with"
_METADATA_KEY = "hf_qat_source"
_CONSTANTS = ("inv_freq", "masked_bias", "_extra_state")


@dataclass(frozen=True)
class Composite:
    """A multimodal source of which only the language model was loaded. It is saved whole again."""

    config: dict[str, Any]
    part: str
    """The key of the language model's config."""

    def config_with(self, language: dict[str, Any]) -> dict[str, Any]:
        """The whole model's config, with this one for its language model."""
        outer = ("architectures", "quantization_config", "transformers_version")
        config = {**self.config, self.part: {k: v for k, v in language.items() if k not in outer}}
        if "tie_word_embeddings" in language:
            config["tie_word_embeddings"] = language["tie_word_embeddings"]
        return copy.deepcopy(config)


@dataclass(frozen=True)
class Inventory:
    """Each tensor of the source is in one of `places`, `carried` and `dropped`, by the source's name."""

    places: dict[str, Place] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)
    """The tensors that the class does not model. They are saved as they came."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The reason why each of these tensors is not saved."""
    names: dict[str, str] = field(default_factory=dict)
    """The source's names, by the keys in memory."""
    composite: Composite | None = None

    def carries_inside(self, block: str) -> bool:
        """Whether a carried tensor may depend on the scale of this block's channels."""
        names = (name for key, name in self.names.items() if key.startswith(f"{block}."))
        index = f".{block.rpartition('.')[2]}."
        stored = tuple({"".join(name.partition(index)[:2]) for name in names} | {f"{block}."})
        return any(key.startswith(stored) and not key.endswith(_CONSTANTS) for key in self.carried)

    def metadata(self) -> dict[str, str]:
        """The source's names, for the header of a checkpoint, whose tensors have their names in memory."""
        keys = [*self.names.values(), *(key for key, place in self.places.items() if place.is_converted)]
        composite = self.composite and asdict(self.composite)
        return {_METADATA_KEY: json.dumps({"keys": keys, "composite": composite})}


def take_inventory(
    model: PreTrainedModel,
    source: Source,
    conversions: Sequence[Any] | None = None,
    with_values: bool = True,
) -> Inventory:
    """Accounts for each tensor of the source that `model` was loaded from.

    `conversions` are those that the loading used, if not the architecture's own.
    """
    files, saved, config = WeightFiles(source.weight_files()), source.manifest, source.config()
    if not files.specs:
        return Inventory()
    earlier = set(saved.carried if saved else ())
    own = [key for key in files.specs if key not in earlier]
    layers = {key.rpartition(".")[0] for key in own if saved and key.endswith(LAYER_MARKS)}
    own = list(dict.fromkeys(f"{layer}.weight" if (layer := layer_of(key, layers)) else key for key in own))
    keys = KeyMap(model, conversions=conversions)
    places = keys.places([*own, *earlier])
    rest = [key for key in own if key not in places]

    own_class = stock_class(model).__name__
    is_same_class = own_class in (config.get("architectures") or [own_class])
    theirs = skeleton_of(config, model) if rest else None
    is_same_task = theirs is None or (not is_same_class and model.can_generate() and theirs.can_generate())
    dropped = {key: MASK for key in rest if _is_causal_mask(files, key)}
    if theirs is not None and not is_same_task:
        dropped |= dict.fromkeys(KeyMap(theirs).places(rest), NOT_ASKED_FOR)
    carried = [key for key in [*rest, *sorted(earlier - places.keys())] if key not in dropped]
    if quantized := [key for key in carried if layer_of(key, layers)]:
        raise QATError(
            f"A {type(model).__name__} has no place for the quantized {quantized[0]}: "
            f"load the model as a {config['architectures'][0]}."
        )

    composite: Composite | None = None
    if theirs is not None and is_same_task:  # `model` may be the source's language model
        whole = theirs.config
        parts = [part for part in whole.sub_configs if type(getattr(whole, part, None)) is type(model.config)]
        composite = Composite(json.loads(whole.to_json_string()), parts[0]) if parts else None
    named: Collection[str] = places
    if saved and saved.version == 1:  # it has the names in memory, whatever its own source had
        named = ()
    elif saved and saved.layout == "checkpoint":
        noted = json.loads(files.metadata.get(_METADATA_KEY, '{"keys": [], "composite": null}'))
        named, composite = noted["keys"], noted["composite"] and Composite(**noted["composite"])
        places |= keys.places(named)
        composite = composite if is_same_class else None
    # Under another head, the base model's prefix is that head's to give.
    named_places = keys.places(named, may_change_prefix=is_same_class or composite is not None)
    names = {place.keys[0]: key for key, place in named_places.items() if not place.is_converted}
    tensors = dict(files.items(carried)) if with_values else {key: files.specs[key] for key in carried}
    return Inventory(places, tensors, dropped, names, composite)


def _is_causal_mask(files: WeightFiles, key: str) -> bool:
    """Whether a tensor is a causal mask. GPT-2 and its kin store one a layer: a tenth of their files."""
    if key not in files.specs or not key.endswith((".attn.bias", ".attention.bias", ".causal_mask")):
        return False
    mask = files.read(key)
    return mask.ndim == 4 and torch.equal(mask, mask.bool().tril().to(mask.dtype))
