"""The tensors in safetensors and `.bin` files, and the checks that find such files damaged."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from hf_qat.errors import QATError, first_line
from hf_qat.serialization.folder import GET_AGAIN, refuse_lfs_pointer


class WeightFiles:
    """The weight files of one model. Making one reads their headers, and refuses a file that is damaged.

    Tensors are read as copies, never as views of a mapped file: its pages would stay resident, and the file
    may yet be overwritten.
    """

    specs: dict[str, Tensor]
    """The shape and dtype of each stored tensor, as a tensor on the meta device."""
    file_of: dict[str, Path]

    def __init__(self, files: Iterable[str | Path]) -> None:
        self.files, self.specs, self.file_of = list(map(Path, files)), {}, {}
        for file in self.files:
            refuse_lfs_pointer(file)
            try:  # only a real load finds that a `.bin` file is cut short
                content = load_state_dict(str(file), "meta" if file.suffix == ".safetensors" else "cpu")
            except Exception as error:  # the zip reader and the unpickler raise many kinds
                raise QATError(f"{file} cannot be read ({first_line(error)}): {GET_AGAIN}") from error
            for key, tensor in content.items():
                if isinstance(tensor, Tensor):
                    self.specs[key], self.file_of[key] = tensor.to("meta"), file

    @property
    def metadata(self) -> dict[str, str]:
        """The free text in the header of the first safetensors file."""
        with safe_open(self.files[0], framework="pt") as tensors:
            return tensors.metadata() or {}

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """One tensor, or some rows of one in a safetensors file."""
        if rows is None:
            return dict(self.items([key]))[key]
        with safe_open(self.file_of[key], framework="pt") as tensors:
            return tensors.get_slice(key)[rows].clone()

    def items(self, keys: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """These tensors, or all, with their keys. They are read one at a time, file by file."""
        by_file: dict[Path, list[str]] = {}
        for key in self.specs if keys is None else keys:
            by_file.setdefault(self.file_of[key], []).append(key)
        for file, wanted in by_file.items():
            if file.suffix == ".safetensors":
                with safe_open(file, framework="pt", backend="pread") as tensors:
                    yield from ((key, tensors.get_tensor(key)) for key in wanted)
            else:
                content = load_state_dict(str(file))
                for key in wanted:
                    yield key, content[key].clone(memory_format=torch.contiguous_format)

    def main_dtype(self) -> torch.dtype | None:
        """The float dtype that most of the stored numbers have."""
        counts = Counter[torch.dtype]()
        for tensor in self.specs.values():
            counts[tensor.dtype] += tensor.numel() if tensor.is_floating_point() else 0
        return max(+counts, key=counts.__getitem__, default=None)


def require_readable(files: Iterable[str | Path]) -> None:
    """Refuses damaged files by their headers, before any long work rests on them."""
    WeightFiles(files)


def require_finite(tensors: Iterable[tuple[str, Tensor]], where: str) -> None:
    """Refuses NaN, and infinity in a matrix. A vector may be infinite, as a bias that masks a class is."""
    for name, tensor in tensors:
        if not (tensor.is_floating_point() and tensor.numel()):
            continue
        extremes = (tensor.half() if tensor.itemsize == 1 else tensor).aminmax()  # FP8 has no aminmax
        if any(each.isnan() or (each.isinf() and tensor.ndim > 1) for each in extremes):
            raise QATError(
                f"{name} of {where} holds NaN or infinity: "
                "download the model again, or use an earlier checkpoint of it."
            )
