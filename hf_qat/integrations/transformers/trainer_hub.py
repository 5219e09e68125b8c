"""The `Trainer` methods that write the model card and push to the Hub, for a quantized model.

The stock ones would copy a checkpoint's latent weights to the root of the repository, and replace our card.
"""

import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from transformers import PreTrainedModel, Trainer
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, PushInProgress

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.integrations.peft.lora import inner_model, is_from_peft
from hf_qat.integrations.transformers.saving import card_of
from hf_qat.log import logger
from hf_qat.serialization.atomic import DRAFT_PREFIX, atomic_folder
from hf_qat.serialization.card import without_source
from hf_qat.serialization.folder import CARD_NAME, json_bytes, read_json, read_manifest
from hf_qat.serialization.hub import RETRY_NAME, Commit, HubRepository, Upload
from hf_qat.serialization.record import (
    RECORD_NAME,
    LocalFolder,
    holds_trainers_card,
    read_record,
    refuse_shadows,
)
from hf_qat.serialization.redaction import last_part
from hf_qat.serialization.side_files import is_side_file
from hf_qat.serialization.writer import require_packed

_NOT_UPLOADED = ["_*", f"{PREFIX_CHECKPOINT_DIR}-*", f"{DRAFT_PREFIX}*", f"{RETRY_NAME}/*", RECORD_NAME]
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model[-.][^/]*(safetensors|bin)[^/]*")


class ModelCardMixin:
    def create_model_card(self: Any, *args: Any, **details: Any) -> None:
        """Writes the trainer's own card, followed by our sections on the quantization."""
        model = _own_model(self)
        if model is None or not self.is_world_process_zero():
            return super().create_model_card(*args, **details)  # type: ignore[misc]
        folder, output_dir = Path(self.args.output_dir), self.args.output_dir
        with tempfile.TemporaryDirectory() as elsewhere:
            self.args.output_dir = str(Path(elsewhere, folder.resolve().name))
            Path(self.args.output_dir).mkdir(exist_ok=True)
            try:
                super().create_model_card(*args, **details)  # type: ignore[misc]
                theirs = Path(self.args.output_dir, CARD_NAME).read_text(encoding="utf-8")
            finally:
                self.args.output_dir = output_dir
        source = model.hf_quantizer.source
        if not source.is_on_hub and source.ancestor:  # the card must not show a local path
            theirs = without_source(theirs, model.config.name_or_path, source.ancestor.name)
        model.hf_quantizer.trainer_card = theirs  # later saves keep it
        saved = read_manifest(folder) if (folder / CONFIG_NAME).is_file() else None
        if holds_trainers_card(LocalFolder(folder)):
            (folder / CARD_NAME).unlink()
        with atomic_folder(folder) as scratch:
            (scratch / CARD_NAME).write_bytes((card_of(model, folder, saved) if saved else theirs).encode())


class PushMixin(Trainer):
    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **details: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        self._save_for_push()
        if not self.is_world_process_zero():
            return None
        repository = self._repository(token, private, revision)
        self.hub_model_id = repository.name
        self.create_model_card(**{"model_name": repository.name.rpartition("/")[2], **details})
        upload = self._upload_of_output(repository, commit_message)
        return upload() if blocking else self._in_background(upload)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Every rank calls, since packing a sharded model takes them all."""
        strategy, pending = self.args.hub_strategy, getattr(self, "push_in_progress", None)
        is_busy = pending is not None and not pending.is_done() and not self.args.hub_always_push
        if strategy == HubStrategy.END or ranks.gathered(is_busy)[0]:
            return
        self._save_for_push()
        if not self.is_world_process_zero():
            return
        message, checkpoint = f"Training in progress, step {self.state.global_step}", Path(checkpoint_folder)

        def upload() -> None:
            try:
                repository = self._repository()
                self._upload_of_output(repository, message)()
                if strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS):
                    place = "last-checkpoint" if strategy == HubStrategy.CHECKPOINT else checkpoint.name
                    files = {f"{place}/{name}": each for name, each in _shareable_files(checkpoint).items()}
                    repository.commit(Commit(files, [], []), Upload(checkpoint, f"{message}, checkpoint"))
            except (ValueError, OSError) as error:  # training goes on, and the next push makes up for it
                logger.warning("The push of %s failed: %s", checkpoint.name, error)

        self._in_background(upload)

    def _save_for_push(self) -> None:
        self._require_packing()
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self._finish_current_push()
        self.save_model(_internal_call=True)

    def _require_packing(self) -> None:
        require_packed(Path(self.args.output_dir))
        if getattr(self, "model", None) is not None and _own_model(self) is None:
            raise QATError(
                f"A Trainer would push the latent weights inside this {type(self.model).__name__}: switch "
                "push_to_hub off, and call push_to_hub on the quantized model itself."
            )

    def check_push(self) -> None:
        """Raises now, before training, if pushing the output folder would fail."""
        self._require_packing()
        refuse_shadows(LocalFolder(Path(self.args.output_dir)), [ADAPTER_CONFIG_NAME])
        self._repository()

    def _repository(
        self, token: str | None = None, private: bool | None = None, revision: str | None = None
    ) -> HubRepository:
        return HubRepository(
            getattr(self, "hub_model_id", None)
            or self.args.hub_model_id
            or Path(self.args.output_dir).absolute().name,
            token or self.args.hub_token,
            self.args.hub_private_repo if private is None else private,
            revision or self.args.hub_revision,
        )

    def _upload_of_output(self, repository: HubRepository, message: str | None) -> Callable[[], CommitInfo]:
        """A trainer uploads all of its output folder, such as logs and metrics."""
        folder = Path(self.args.output_dir)
        ours = read_record(LocalFolder(folder))
        others = {
            name: content
            for name, content in _shareable_files(folder, _NOT_UPLOADED).items()
            if (name not in ours and not _WEIGHTS.fullmatch(name))
            or (self.processing_class is not None and is_side_file(name))
        }
        upload = Upload(folder, message, tags=self.model.model_tags or (), of_trainer=others)
        return partial(repository.upload, upload)

    def _in_background(self, work: Callable[[], Any]) -> Future[Any]:
        pool = ThreadPoolExecutor(max_workers=1)
        self.push_in_progress = PushInProgress([future := pool.submit(work)])
        pool.shutdown(wait=False)
        return future


def _shareable_files(folder: Path, ignored: Sequence[str] = ()) -> dict[str, Path | bytes]:
    """The files to upload, without local paths or the pickled arguments, which resuming does not need."""
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    patterns = [*ignored, *DEFAULT_IGNORE_PATTERNS, f"*{TRAINING_ARGS_NAME}"]
    files: dict[str, Path | bytes] = {}
    for name in filter_repo_objects(names, ignore_patterns=patterns):
        files[name] = file = folder / name
        state = read_json(file) if file.name == TRAINER_STATE_NAME else {}
        if best := state.get("best_model_checkpoint"):
            files[name] = json_bytes({**state, "best_model_checkpoint": last_part(best)})
    return files


def _own_model(trainer: Trainer) -> PreTrainedModel | None:
    """The trainer's QAT model. None inside a module of the user's, which is saved as a plain state dict."""
    outer = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    model = inner_model(outer)
    is_ours = hasattr(getattr(model, "hf_quantizer", None), "manifest")
    return model if is_ours and (model is outer or is_from_peft(outer)) else None
