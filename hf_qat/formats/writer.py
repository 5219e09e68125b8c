"""The one writer of finished models and checkpoints. It stands in for a prepared model's save_pretrained."""

import os
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import CONFIG_NAME, cached_file

from hf_qat import ranks
from hf_qat.errors import QATError, first_line
from hf_qat.formats.card import is_ours, write_card
from hf_qat.formats.contents import write_model
from hf_qat.formats.folder import read_manifest, staged, writing_to
from hf_qat.formats.hub import CARD_NAME, HubRepository
from hf_qat.formats.manifest import Manifest
from hf_qat.layers.adapters import merged
from hf_qat.layers.base import find_blocks
from hf_qat.layers.paging import holding
from hf_qat.layers.sharding import Twin, is_sharded
from hf_qat.log import logger

_CHECKPOINT_FOLDER = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-\d+")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    """Writes the packed model, or a resumable checkpoint into a folder named like Trainer's."""
    folder = Path(save_directory)
    if folder.is_file():
        raise QATError(f"{folder} is a file: give a folder to save the model in.")
    if is_sharded(model) and state_dict is None:  # every rank calls, and has to help with the gathering
        twin = Twin(model).model
        if is_main_process and ranks.is_first():
            _write(twin, folder, push_to_hub, options)
        else:
            for block in find_blocks(twin).values():
                with holding(block):
                    pass
        ranks.wait()
    elif is_main_process and ranks.is_first():
        if is_sharded(model):
            model = Twin(model, state_dict).model
        elif state_dict is not None:
            _require_own_state(model, state_dict)
        with merged(model):
            _write(model, folder, push_to_hub, options)


def push_to_hub(model: PreTrainedModel, repo_id: str, **options: Any) -> None:
    """The stock method would put an empty card in the place of ours."""
    folder = tempfile.mkdtemp(
        prefix="hf_qat-"
    )  # it stays if the upload fails, for the command that retries it
    save_pretrained(model, folder, push_to_hub=True, repo_id=repo_id, **options)
    shutil.rmtree(folder)


def take_over_saving(model: PreTrainedModel) -> None:
    model.save_pretrained = partial(save_pretrained, model)
    model.push_to_hub = partial(push_to_hub, model)


def is_checkpoint(folder: Path) -> bool:
    return bool(_CHECKPOINT_FOLDER.fullmatch(folder.name))


def _write(model: PreTrainedModel, folder: Path, push_to_hub: bool, options: dict[str, Any]) -> None:
    with writing_to(folder), staged(folder) as scratch:
        manifest = write_model(model, scratch, model.hf_quantizer.manifest, is_checkpoint(folder), options)
        if not _has_own_tokenizer(folder, manifest):
            copy_tokenizer(model.name_or_path, scratch)
        if manifest.layout != "checkpoint" and is_ours(folder / CARD_NAME):
            write_card(scratch, manifest)
        written = [file.name for file in scratch.iterdir()]
    if push_to_hub:
        name = options.get("repo_id", folder.name)
        repository = HubRepository(name, options.get("token"), options.get("private"))
        details = map(options.get, ("commit_message", "revision", "create_pr"))
        repository.upload(folder, {*written, CARD_NAME}, *details)


def _require_own_state(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> None:
    live = model.state_dict()
    if live.keys() != state_dict.keys() or not all(
        torch.equal(tensor, state_dict[key].to(tensor.device)) for key, tensor in live.items()
    ):
        raise QATError("state_dict differs from the model's own weights: call load_state_dict, then save.")


def _has_own_tokenizer(folder: Path, manifest: Manifest) -> bool:
    """One that the user saved there is kept, unless it came with another model."""
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return False
    if not (folder / CONFIG_NAME).exists():
        return True
    try:
        earlier = read_manifest(folder)
    except QATError:
        return False
    return earlier is not None and earlier.base_model == manifest.base_model


def copy_tokenizer(source: str, folder: Path) -> None:
    try:
        lookups = (
            cached_file(source, n, _raise_exceptions_for_missing_entries=False) for n in _TOKENIZER_FILES
        )
        if source and any(lookups):
            AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(folder)
    except (OSError, ValueError, ImportError) as error:
        logger.warning(
            "The tokenizer was not copied (%s): save it with its save_pretrained.", first_line(error)
        )
