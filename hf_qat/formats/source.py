"""Where a model came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from hf_qat.formats.folder import safetensors_files


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...] = ()

    @classmethod
    def of_loading(cls, model: PreTrainedModel, checkpoint_files: Sequence[str] | None) -> "Source":
        """The source of a model that `from_pretrained` is loading."""
        return cls(model.name_or_path, tuple(map(Path, checkpoint_files or ())))

    def weight_files(self) -> list[Path]:
        return list(self.files) or (safetensors_files(self.name) if self.name else [])
