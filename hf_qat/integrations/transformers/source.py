"""Works out the `Source` that `from_pretrained` is loading, and checks that it has filled the model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.integrations.private_names import attention_implementation
from hf_qat.integrations.transformers.call_stack import from_pretrained_options
from hf_qat.layers.experts import find_experts, fused_parts
from hf_qat.layers.offloading import is_placeholder
from hf_qat.layers.plan import Plan
from hf_qat.layers.trainable import STATE
from hf_qat.serialization.folder import config_file
from hf_qat.serialization.inventory import Inventory
from hf_qat.serialization.names import KeyMap
from hf_qat.serialization.source import Source, kept_hub_options
from hf_qat.serialization.weight_files import WeightFiles, require_finite, require_readable


def source_of(model: PreTrainedModel, checkpoint_files: Sequence[str] | None) -> Source:
    """The source that one of our loaders has opened and checked, or else the one that the user named."""
    is_built_in = type(model).__module__.startswith("transformers.")
    files = tuple(Path(file).absolute() for file in checkpoint_files or ())
    if (opened := Source.being_opened()) is not None:
        source = replace(opened, files=files) if files else opened
    else:
        source = _named_source(model, files, trust_remote_code=not is_built_in and model.is_remote_code())
    if is_built_in:
        source.require_trust()
    if opened is None:
        require_readable(source.weight_files())
    return source


def _named_source(model: PreTrainedModel, files: tuple[Path, ...], trust_remote_code: bool) -> Source:
    options, name, folder = from_pretrained_options(), model.name_or_path if files else "", None
    hub_options, subfolder = kept_hub_options(options), options.get("subfolder") or ""
    if name:
        with suppress(QATError):  # there need be no config.json if the caller has passed a config
            file = config_file(name, revision=options.get("revision"), subfolder=subfolder, **hub_options)
            folder = file.parent.absolute()
    return Source(
        name,
        folder,
        is_on_hub=not Path(name).exists(),
        subfolder=subfolder.strip("/"),
        variant=options["variant"],
        trust_remote_code=trust_remote_code,
        attn_implementation=attention_implementation(model.config),
        hub_options=hub_options,
        files=files,
    )


def holds_experts_apart(source: Source, split: PreTrainedModel, files: Sequence[str] | None) -> bool:
    """Whether the source has a tensor for each layer of each expert, as the skeleton `split` has.

    A model that hf_qat saved has them fused only if all are float. `files` are those being loaded.
    """
    if source.manifest is not None:
        keys, parts = KeyMap(split), {key for keys in fused_parts(split).values() for key in keys}
        places = (keys.place(key.removesuffix("_packed")) for key in WeightFiles(source.weight_files()).specs)
        return any(place and not place.is_converted and place.keys[0] in parts for place in places)
    if not (files and all(file.endswith(".safetensors") for file in files)):
        return False
    fused = [each for experts in find_experts(split).values() for each in experts.fused]
    stored = {".".join(key.split(".")[-4:]) for key in WeightFiles(files).specs}
    return all(each.is_stock and f"experts.0.{each.layers[0]}.weight" in stored for each in fused)


def require_finite_parameters(model: PreTrainedModel, inventory: Inventory, source: str) -> None:
    """Checks the values that this process has loaded. The error names the tensor as the source does."""
    names = {key: name for name, place in inventory.places.items() for key in place.keys}
    for key, parameter in model.named_parameters():
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        is_grid = key.rpartition(".")[2] in STATE[1:]  # added on meta for FSDP, and not filled in yet
        if not (is_grid or values.is_meta or is_placeholder(values)):
            require_finite([(names.get(key, key), values.detach())], source or "the state_dict")


def require_some_loaded(model: PreTrainedModel, inventory: Inventory, plan: Plan) -> None:
    """Transformers fills a class that the files do not fit with random numbers, and only warns."""
    loaded = {key.removesuffix(".weight") for place in inventory.places.values() for key in place.keys}
    unused = [*inventory.carried, *inventory.dropped]
    if unused and loaded.isdisjoint(plan.schemes.keys() - plan.tied_to.keys()):
        raise QATError(
            f"A {type(model).__name__} finds none of its layers among the tensors, such as {unused[0]}: "
            "load the model with the class that its config.json names under architectures."
        )
