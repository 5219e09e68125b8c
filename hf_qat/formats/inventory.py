"""What becomes of each tensor of a source. It is noted on loading: the source may be gone by the save."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from hf_qat.errors import QATError
from hf_qat.formats.composite import Composite, skeleton_of
from hf_qat.formats.names import KeyMap, Place, layer_of
from hf_qat.formats.source import Source
from hf_qat.layers.sharding import empty_like, stock_class

MASK = "a causal mask, which the model computes"
NOT_ASKED_FOR = "part of the source's architecture, but not of the class and config that it was loaded with"
_METADATA_KEY = "hf_qat_source"
_CONSTANTS = ("inv_freq", "masked_bias", "_extra_state")
_GRID_MARKS = ("weight_scale", "grid_bits")


@dataclass(frozen=True)
class Inventory:
    """Each tensor of the source is in one of `places`, `carried` and `dropped`, by the source's name."""

    places: dict[str, Place] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)
    """Those that the class does not model. They are saved as they came."""
    dropped: dict[str, str] = field(default_factory=dict)
    """With the reason."""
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
        """For the header of a checkpoint, whose tensors have their names in memory."""
        keys = [*self.names.values(), *(key for key, place in self.places.items() if place.is_converted)]
        composite = self.composite and asdict(self.composite)
        return {_METADATA_KEY: json.dumps({"keys": keys, "composite": composite})}

    def require_saved(self, model: PreTrainedModel, saved: Collection[str]) -> None:
        """`saved` are the keys in memory whose values were written, or are tied to one that was."""
        lost = {key: name for name, place in self.places.items() for key in place.keys if key not in saved}
        if not lost:
            return
        stock = empty_like(model)
        needed = KeyMap(stock).places(lost.values())  # a part may have been removed along with its config
        if needed:
            raise QATError(
                f"The model no longer has {next(iter(needed))} of its source ({len(needed)} tensors in all), "
                "though its config describes it: put it back, or change the config to match."
            )


def take_inventory(
    model: PreTrainedModel,
    source: Source,
    conversions: Sequence[Any] | None = None,
    with_values: bool = True,
) -> Inventory:
    """`conversions` are those that the loading used, if not the architecture's own."""
    files, saved, config = source.weight_files(), source.manifest, source.config()
    if not files:
        return Inventory()
    file_of = {key: file for file in files for key in stored_tensors([file])}
    earlier = set(saved.carried if saved else ())
    own = [key for key in file_of if key not in earlier]
    layers = {key.rpartition(".")[0] for key in own if saved and key.endswith(_GRID_MARKS)}
    own = list(dict.fromkeys(f"{layer}.weight" if (layer := layer_of(key, layers)) else key for key in own))
    keys = KeyMap(model, conversions=conversions)
    places = keys.places([*own, *earlier])
    rest = [key for key in own if key not in places]

    own_class = stock_class(model).__name__
    is_same_class = own_class in (config.get("architectures") or [own_class])
    theirs = skeleton_of(config, model) if rest else None
    is_same_task = theirs is None or (not is_same_class and model.can_generate() and theirs.can_generate())
    dropped = {key: MASK for key in rest if _is_causal_mask(file_of.get(key), key)}
    if theirs is not None and not is_same_task:
        dropped |= dict.fromkeys(KeyMap(theirs).places(rest), NOT_ASKED_FOR)
    carried = [key for key in [*rest, *sorted(earlier - places.keys())] if key not in dropped]
    if quantized := [key for key in carried if layer_of(key, layers)]:
        raise QATError(
            f"A {type(model).__name__} has no place for the quantized {quantized[0]}: "
            f"load the model as a {config['architectures'][0]}."
        )

    composite = Composite.around(model, theirs) if theirs is not None and is_same_task else None
    named: Collection[str] = places
    if saved and saved.version == 1:  # it has the names in memory, whatever its own source had
        named = ()
    elif saved and saved.layout == "checkpoint":
        noted = _noted(files[0])
        named, composite = noted["keys"], noted["composite"] and Composite(**noted["composite"])
        places |= keys.places(named)
        composite = composite if is_same_class else None
    # Under another head, the base model's prefix is that head's to give.
    named_places = keys.places(named, may_change_prefix=is_same_class or composite is not None)
    names = {place.keys[0]: key for key, place in named_places.items() if not place.is_converted}
    return Inventory(places, _read(file_of, carried, with_values), dropped, names, composite)


def stored_tensors(files: Sequence[Path]) -> dict[str, Tensor]:
    """The tensors of safetensors or `.bin` files, without their values."""
    contents = (load_state_dict(str(file), map_location="meta") for file in files)
    return {key: each for content in contents for key, each in content.items() if isinstance(each, Tensor)}


def main_dtype(files: Sequence[Path]) -> torch.dtype | None:
    """The float dtype that most of the stored numbers have."""
    counts = Counter[torch.dtype]()
    for tensor in stored_tensors(files).values():
        counts[tensor.dtype] += tensor.numel() if tensor.is_floating_point() else 0
    return max(+counts, key=counts.__getitem__, default=None)


def _noted(file: Path) -> dict[str, Any]:
    with safe_open(file, framework="pt") as tensors:
        return json.loads((tensors.metadata() or {}).get(_METADATA_KEY, '{"keys": [], "composite": null}'))


def _read(file_of: dict[str, Path], keys: Sequence[str], with_values: bool = True) -> dict[str, Tensor]:
    """Copies, not views of the files, which may yet be overwritten."""
    tensors: dict[str, Tensor] = {}
    for file in dict.fromkeys(file_of[key] for key in keys):
        wanted = [key for key in keys if file_of[key] == file]
        if with_values and file.suffix == ".safetensors":
            with safe_open(file, framework="pt", backend="pread") as opened:
                tensors |= {key: opened.get_tensor(key) for key in wanted}
        else:
            content = load_state_dict(str(file), map_location="cpu" if with_values else "meta")
            tensors |= {key: content[key].clone(memory_format=torch.contiguous_format) for key in wanted}
    return tensors


def _is_causal_mask(file: Path | None, key: str) -> bool:
    """GPT-2 and its kin were saved with one for each layer, which add up to a tenth of the file."""
    if file is None or not key.endswith((".attn.bias", ".attention.bias", ".causal_mask")):
        return False
    mask = _read({key: file}, [key])[key]
    return mask.ndim == 4 and torch.equal(mask, mask.bool().tril().to(mask.dtype))
