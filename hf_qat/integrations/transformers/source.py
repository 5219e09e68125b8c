"""Works out the `Source` of a model that `from_pretrained` is loading."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.integrations.private_names import attention_implementation
from hf_qat.integrations.transformers.call_stack import from_pretrained_options
from hf_qat.serialization.folder import config_file
from hf_qat.serialization.source import Source, kept_hub_options
from hf_qat.serialization.weight_files import require_readable


def source_of(model: PreTrainedModel, checkpoint_files: Sequence[str] | None) -> Source:
    """The source that one of our loaders has opened and checked, or else the one that the user named."""
    is_stock = type(model).__module__.startswith("transformers.")
    files = tuple(Path(file).absolute() for file in checkpoint_files or ())
    if (opened := Source.being_opened()) is not None:
        source = replace(opened, files=files) if files else opened
    else:
        source = _named_source(model, files, trust_remote_code=not is_stock and model.is_remote_code())
    if is_stock:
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
