"""Checks our files against their config. Transformers would fill what is missing with random numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_qat.errors import QATError, first_line

_AGAIN = "copy or download the model again."
_SCALES = ("weight_scale", "input_scale", "base_scale", "scale_log_gain", "input_range")


class Headers:
    """The file and the shape of each stored tensor."""

    def __init__(self, files: Sequence[str]) -> None:
        self.files: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._place = files[0] if len(files) == 1 else str(Path(files[0]).parent / "*.safetensors")
        for file in files:
            try:
                with safe_open(file, framework="pt") as tensors:
                    for key in tensors.keys():  # noqa: SIM118
                        self.files[key], self.shapes[key] = file, tuple(tensors.get_slice(key).get_shape())
            except (OSError, SafetensorError) as error:
                raise QATError(f"{file} cannot be read ({first_line(error)}): {_AGAIN}") from error

    def require(self, expected: Mapping[str, Tensor]) -> None:
        if missing := [key for key in expected if key not in self.files]:
            raise QATError(
                f"{self._place} lacks {len(missing)} of its tensors, such as {missing[0]}: {_AGAIN}"
            )
        for key, like in expected.items():
            if self.shapes[key] != tuple(like.shape):
                raise QATError(
                    f"{self.files[key]} holds {key} in the shape {list(self.shapes[key])}, where the config "
                    f"describes {list(like.shape)}: {_AGAIN}"
                )

    def refuse(self, extra: Sequence[str]) -> None:
        if extra:
            raise QATError(f"{self.files[extra[0]]} has the extra tensor {extra[0]}: {_AGAIN}")

    def check_values(self, layer: str, tensors: Mapping[str, Tensor], shape: tuple[int, ...]) -> None:
        for leaf, tensor in tensors.items():
            key = f"{layer}.{leaf}"
            if leaf in _SCALES and not tensor.isfinite().all():
                raise QATError(f"{self.files[key]} holds NaN or infinity in {key}: {_AGAIN}")
            if leaf == "weight_shape" and tuple(tensor.tolist()) != shape:
                raise QATError(f"{self.files[key]} gives {layer} the wrong shape: {_AGAIN}")
