"""`save_pretrained` and `push_to_hub` of a quantized model, also under PEFT and FSDP."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from huggingface_hub import CommitInfo
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.integrations.fsdp import GatheredModel
from hf_qat.integrations.peft.lora import MERGE_FIRST, merged
from hf_qat.integrations.transformers.call_stack import running_trainer
from hf_qat.integrations.transformers.edits import follow_edits
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.offloading import holding
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.states import calibrate_if_due, due_calibration
from hf_qat.log import logger
from hf_qat.serialization.atomic import atomic_folder
from hf_qat.serialization.card import model_card, tagged
from hf_qat.serialization.folder import CARD_NAME
from hf_qat.serialization.hub import HubRepository, Upload
from hf_qat.serialization.lineage import note_own_loop
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.writer import is_checkpoint, require_packed, write_model
from hf_qat.targets.table import working_targets

_REPOSITORY_OPTIONS = ("token", "private", "revision")
_COMMIT_OPTIONS = ("commit_message", "commit_description", "create_pr")
_PART_REFUSAL = (
    "cannot be packed on its own: save the whole model, and open that with the class of the part, such as "
    "AutoModel."
)
_LOAD_REFUSAL = (
    "Transformers cannot load an adapter onto a quantized model: load its base model with the QATConfig "
    f"and call peft.PeftModel.from_pretrained(model, adapter), or {MERGE_FIRST}"
)
_ADD_REFUSAL = "An adapter from model.add_adapter cannot be saved merged: use peft.get_peft_model."


def take_over_saving(model: PreTrainedModel) -> None:
    """Replaces the two methods on this one object, and makes those that would save only a part refuse."""
    model.save_pretrained = partial(save_pretrained, model)
    model.push_to_hub = partial(push_to_hub, model)
    for name, part in model.named_modules():
        if name and isinstance(part, PreTrainedModel) and find_layers(part, QuantizedLayer):
            part.save_pretrained = part.push_to_hub = partial(_refuse, f"model.{name} {_PART_REFUSAL}")
    # Transformers' own adapter calls leave no `PeftModel`, and save the adapter without its base.
    model.load_adapter, model.add_adapter = partial(_refuse, _LOAD_REFUSAL), partial(_refuse, _ADD_REFUSAL)
    if model.hf_quantizer.is_trainable:  # the source may be gone by the time that training ends
        model.hf_quantizer.source.hold()


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    **options: Any,
) -> CommitInfo | None:
    """Writes the packed model, or a resumable checkpoint into a folder named like Trainer's.

    Besides transformers' options, it takes `model_card=False`, to write no README.md.
    """
    folder = Path(save_directory)
    if folder.is_file():
        raise QATError(f"{folder} is a file: give a folder to save the model in.")
    if push_to_hub:
        require_packed(folder)
    if due_calibration(model) and ranks.count() > 1:
        raise QATError(
            "The model is still learning in float, and one rank cannot calibrate it: call "
            "trainer.save_model() on every rank, or use QuantizerPlugin(calibration_start=0)."
        )
    calibrate_if_due(model)
    note_own_loop(model)
    writes, result = is_main_process and ranks.is_first(), None
    if is_sharded(model) and state_dict is None:  # every rank calls, and has to help with the gathering
        gathered = GatheredModel(model).model
        if writes:
            result = _write(gathered, folder, push_to_hub, options)
        else:
            for block in find_blocks(gathered).values():
                with holding(block):
                    pass
        ranks.wait()
    elif writes:
        if is_sharded(model):
            model = GatheredModel(model, state_dict).model
        elif state_dict is not None:
            _require_own_state(model, state_dict)
        with merged(model):
            result = _write(model, folder, push_to_hub, options)
    return result


def push_to_hub(model: PreTrainedModel, repo_id: str, **options: Any) -> CommitInfo | None:
    """Uploads the packed model. Transformers' method would blank the card, and leave outdated files."""
    # The folder stays if the upload fails, for the command that retries it.
    folder = Path(tempfile.mkdtemp(prefix="hf_qat-"))
    try:
        result = save_pretrained(model, folder, push_to_hub=True, repo_id=repo_id, **options)
    except QATError as error:
        if str(folder) not in str(error):
            shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    return result


def card_of(model: PreTrainedModel, folder: Path, manifest: Manifest) -> str:
    """The model card for the files that `model` has in `folder`."""
    quantizer = model.hf_quantizer
    trainer_card = getattr(quantizer, "trainer_card", None)
    targets = working_targets(folder)
    card = model_card(folder, manifest, quantizer.source.ancestor, targets, trainer_card=trainer_card)
    return tagged(card, model.model_tags or ())


def _write(model: PreTrainedModel, folder: Path, pushes: bool, options: dict[str, Any]) -> CommitInfo | None:
    """Saves, and perhaps uploads, a model that is whole and has its adapters merged."""
    follow_edits(model)
    access = {name: options.pop(name) for name in _REPOSITORY_OPTIONS if name in options}
    details = {name: options.pop(name) for name in _COMMIT_OPTIONS if name in options}
    repo_id, given_tags = options.pop("repo_id", None), options.pop("tags", None) or []
    has_card, written = options.pop("model_card", True), dict(model.hf_quantizer.source.side_files)
    with atomic_folder(folder) as draft:
        manifest = write_model(model, draft, is_checkpoint(folder), options)
        if has_card and manifest.layout != "checkpoint":
            written[CARD_NAME] = card_of(model, draft, manifest).encode()
            (draft / CARD_NAME).write_bytes(written[CARD_NAME])
    if manifest.layout == "checkpoint" and not model.training and running_trainer() is None:
        logger.info("A folder named checkpoint-N gets latent weights; any other name gets packed ones.")
    if not pushes:
        return None
    tags = [*(model.model_tags or ()), *([given_tags] if isinstance(given_tags, str) else given_tags)]
    repository = HubRepository(repo_id or folder.resolve().name, **access)
    return repository.upload(Upload(folder, **details, tags=tags, written=written))


def _require_own_state(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> None:
    live = model.state_dict()
    if live.keys() != state_dict.keys() or not all(
        torch.equal(tensor, state_dict[key].to(tensor.device)) for key, tensor in live.items()
    ):
        raise QATError("state_dict differs from the model's own weights: call load_state_dict, then save.")


def _refuse(message: str, /, *args: Any, **options: Any) -> NoReturn:
    raise QATError(message)
