"""Saves and restores a `PeftModel` of ours. An adapter means nothing without its calibrated base."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_NAME

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.formats.folder import give_usual_permissions, writing_to
from hf_qat.formats.writer import is_checkpoint
from hf_qat.layers.adapters import inner_model

_MARK = "hf_qat_adapter_checkpoint"
_OF_ADAPTERS = (".lora_", ".modules_to_save.", ".trainable_tokens_")


def save_pretrained(
    wrapper: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """The merged, packed model. A checkpoint gets the adapters, and the whole state for resuming."""
    folder = Path(save_directory)
    if not (is_main_process and ranks.is_first()):
        return
    if not is_checkpoint(folder):
        inner_model(wrapper).save_pretrained(folder, **options)
        for name in (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME):  # loading would put a stale one on top
            (folder / name).unlink(missing_ok=True)
        return
    with writing_to(folder):
        type(wrapper).save_pretrained(wrapper, str(folder), **options)
        for file in folder.rglob(ADAPTER_CONFIG_NAME):  # it must not load on the float model by itself
            config = {**json.loads(file.read_text(encoding="utf-8")), "base_model_name_or_path": None}
            file.write_text(json.dumps(config, indent=2), encoding="utf-8")
        draft = folder / f"{SAFE_WEIGHTS_NAME}.partial"
        save_file(_unshared(wrapper.state_dict()), draft, {"format": "pt", _MARK: "1"})
        draft.replace(folder / SAFE_WEIGHTS_NAME)
        for file in list(folder.rglob("*.safetensors")):
            give_usual_permissions(file)


def load_adapter(wrapper: Any, model_id: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
    """From one of our checkpoints, the calibrated base comes with it."""
    folder = Path(model_id)
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        with safe_open(folder / SAFE_WEIGHTS_NAME, framework="pt") as file:
            if _MARK in (file.metadata() or {}):
                keys = [key for key in file.keys() if not any(part in key for part in _OF_ADAPTERS)]  # noqa: SIM118
                wrapper.load_state_dict({key: file.get_tensor(key) for key in keys}, strict=False)
    elif is_checkpoint(folder) and _lacks_a_base(folder):
        raise QATError(f"{folder} lacks {SAFE_WEIGHTS_NAME}, the base of its adapter: restore the file.")
    return type(wrapper).load_adapter(wrapper, model_id, *args, **options)


def _lacks_a_base(folder: Path) -> bool:
    file = folder / ADAPTER_CONFIG_NAME
    return file.is_file() and not json.loads(file.read_text(encoding="utf-8")).get("base_model_name_or_path")


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Safetensors refuses two names for one tensor."""
    first = {tensor.data_ptr(): key for key, tensor in reversed(state.items())}
    return {key: (t if first[t.data_ptr()] == key else t.clone()).contiguous() for key, t in state.items()}
