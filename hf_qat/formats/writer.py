"""The one writer of finished models and checkpoints. It stands in for a prepared model's save_pretrained."""

import os
import re
import shutil
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from huggingface_hub import CommitInfo
from torch import Tensor
from transformers import PreTrainedModel
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import CONFIG_NAME

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.formats.ancestor import SOURCE_KEY
from hf_qat.formats.atomic import atomic_folder
from hf_qat.formats.card import model_card, tagged
from hf_qat.formats.contents import write_model
from hf_qat.formats.folder import CARD_NAME, json_bytes, read_json
from hf_qat.formats.hub import HubRepository
from hf_qat.formats.lineage import note_own_loop
from hf_qat.formats.manifest import Manifest
from hf_qat.formats.public import Public, without_paths
from hf_qat.formats.side_files import add_stop_token, write_files
from hf_qat.formats.source import Source
from hf_qat.formats.upload_plan import Upload
from hf_qat.layers.adapters import merged
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.edits import follow_edits
from hf_qat.layers.paging import holding
from hf_qat.layers.sharding import Twin, is_sharded

_OF_COMMITS = ("commit_message", "commit_description", "create_pr")
_CHECKPOINT_FOLDER = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-\d+")


def take_over_saving(model: PreTrainedModel) -> None:
    model.save_pretrained = partial(save_pretrained, model)
    model.push_to_hub = partial(push_to_hub, model)
    for name, part in model.named_modules():
        if name and isinstance(part, PreTrainedModel) and find_layers(part, QuantizedLayer):
            part.save_pretrained = part.push_to_hub = partial(_refuse_part, name)
    if model.hf_quantizer.is_trainable:  # the source may be gone by the time that training ends
        model.hf_quantizer.source.hold()


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    """Writes the packed model, or a resumable checkpoint into a folder named like Trainer's."""
    _save(model, Path(save_directory), is_main_process, state_dict, push_to_hub, options)


def push_to_hub(model: PreTrainedModel, repo_id: str, **options: Any) -> CommitInfo | None:
    """Transformers' own would put an empty card in the place of ours, and leave an earlier model's files."""
    # It stays if the upload fails, for the command that retries it.
    folder = Path(tempfile.mkdtemp(prefix="hf_qat-"))
    try:
        result = _save(model, folder, True, None, True, {**options, "repo_id": repo_id})
    except QATError as error:
        if str(folder) not in str(error):
            shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    return result


def is_checkpoint(folder: Path) -> bool:
    return bool(_CHECKPOINT_FOLDER.fullmatch(folder.name))


def require_packed(folder: Path) -> None:
    """For a folder that is to be pushed."""
    if is_checkpoint(folder):
        raise QATError(f"{folder} would get latent weights, which are not for the Hub: use another name.")


def card_of(model: PreTrainedModel, folder: Path, manifest: Manifest) -> str:
    """For the files that `model` has in `folder`."""
    quantizer = model.hf_quantizer
    trainer_card = getattr(quantizer, "trainer_card", None)
    targets = quantizer.working_targets(folder)
    card = model_card(folder, manifest, quantizer.source.ancestor, targets, trainer_card=trainer_card)
    return tagged(card, model.model_tags or ())


def add_side_files(source: Source, folder: Path) -> None:
    """Completes the weights and the config in `folder`, and takes local paths out of the config."""
    write_files(folder, source.side_files)
    if source.stop_token is not None:
        add_stop_token(folder, source.stop_token)
    (folder / CONFIG_NAME).write_bytes(json_bytes(without_paths(read_json(folder / CONFIG_NAME))))


def _save(
    model: PreTrainedModel,
    folder: Path,
    is_main_process: bool,
    state_dict: dict[str, Tensor] | None,
    pushes: bool,
    options: dict[str, Any],
) -> CommitInfo | None:
    if folder.is_file():
        raise QATError(f"{folder} is a file: give a folder to save the model in.")
    if pushes:
        require_packed(folder)
    note_own_loop(model)
    writes, result = is_main_process and ranks.is_first(), None
    if is_sharded(model) and state_dict is None:  # every rank calls, and has to help with the gathering
        twin = Twin(model).model
        if writes:
            result = _write(twin, folder, pushes, options)
        else:
            for block in find_blocks(twin).values():
                with holding(block):
                    pass
        ranks.wait()
    elif writes:
        if is_sharded(model):
            model = Twin(model, state_dict).model
        elif state_dict is not None:
            _require_own_state(model, state_dict)
        with merged(model):
            result = _write(model, folder, pushes, options)
    return result


def _write(model: PreTrainedModel, folder: Path, pushes: bool, options: dict[str, Any]) -> CommitInfo | None:
    follow_edits(model)
    place = [options.pop(name, None) for name in ("repo_id", "token", "private", "revision")]
    details = {name: options.pop(name) for name in _OF_COMMITS if name in options}
    given_tags, source = options.pop("tags", None) or [], model.hf_quantizer.source
    manifest, written = _shareable(model.hf_quantizer.manifest, source), dict(source.side_files)
    with atomic_folder(folder) as scratch:
        manifest = write_model(model, scratch, manifest, is_checkpoint(folder), options)
        add_side_files(source, scratch)
        if manifest.layout != "checkpoint":
            written[CARD_NAME] = card_of(model, scratch, manifest).encode()
            (scratch / CARD_NAME).write_bytes(written[CARD_NAME])
    if not pushes:
        return None
    tags = [*(model.model_tags or ()), *([given_tags] if isinstance(given_tags, str) else given_tags)]
    repository = HubRepository(place[0] or folder.resolve().name, *place[1:])
    return repository.upload(Upload(folder, **details, tags=tags, written=written))


def _shareable(manifest: Manifest, source: Source) -> Manifest:
    settings = dict(manifest.settings)
    if "recipe" in settings:
        settings["recipe"] = Public(settings["recipe"]).settings
    if (ancestor := source.ancestor) is not None:
        settings[SOURCE_KEY] = asdict(ancestor)
    return replace(manifest, base_model=ancestor.name if ancestor else None, settings=settings)


def _require_own_state(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> None:
    live = model.state_dict()
    if live.keys() != state_dict.keys() or not all(
        torch.equal(tensor, state_dict[key].to(tensor.device)) for key, tensor in live.items()
    ):
        raise QATError("state_dict differs from the model's own weights: call load_state_dict, then save.")


def _refuse_part(name: str, *args: Any, **options: Any) -> NoReturn:
    raise QATError(
        f"model.{name} cannot be packed on its own: save the whole model, and open that with the class of "
        "the part, such as AutoModel."
    )
