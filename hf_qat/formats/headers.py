"""Checks our files against their config. Transformers would fill what is missing with random numbers."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_qat.errors import QATError, first_line
from hf_qat.formats.names import KeyMap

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
        self.stored = {key: key for key in self.files}
        self.converted: dict[str, tuple[str, ...]] = {}
        self.aside: set[str] = set()

    def rename(self, keys: KeyMap, carried: Collection[str]) -> None:
        """From now on, tensors go by their keys in memory. Converted and carried ones are set aside."""
        if missing := [key for key in carried if key not in self.files]:
            self.require(dict.fromkeys(missing, Tensor()))
        places = keys.places(key for key in self.files if key not in carried)
        self.converted = {key: place.keys for key, place in places.items() if place.is_converted}
        live = {key: places[key].keys[0] if key in places else key for key in self.files}
        live |= {key: key for key in self.converted}
        self.aside = {*carried, *self.converted}
        self.stored = {name: key for key, name in live.items()}
        self.files = {live[key]: file for key, file in self.files.items()}
        self.shapes = {live[key]: shape for key, shape in self.shapes.items()}

    def read(self, key: str) -> Tensor:
        with safe_open(self.files[key], framework="pt", backend="pread") as file:
            return file.get_tensor(self.stored[key])

    def require(self, expected: Mapping[str, Tensor]) -> None:
        converted = {key for keys in self.converted.values() for key in keys}
        if missing := [key for key in expected if key not in self.files and key not in converted]:
            raise QATError(
                f"{self._place} lacks {len(missing)} of its tensors, such as {missing[0]}: {_AGAIN}"
            )
        for key, like in expected.items():
            if key not in converted and self.shapes[key] != tuple(like.shape):
                raise QATError(
                    f"{self.files[key]} holds {self.stored[key]} in the shape {list(self.shapes[key])}, "
                    f"where the config describes {list(like.shape)}: {_AGAIN}"
                )

    def refuse(self, extra: Sequence[str]) -> None:
        if extra := [key for key in extra if key not in self.aside]:
            raise QATError(f"{self.files[extra[0]]} has the extra tensor {self.stored[extra[0]]}: {_AGAIN}")

    def check_values(self, layer: str, tensors: Mapping[str, Tensor], shape: tuple[int, ...]) -> None:
        for leaf, tensor in tensors.items():
            key = f"{layer}.{leaf}"
            if leaf in _SCALES and not tensor.isfinite().all():
                raise QATError(f"{self.files[key]} holds NaN or infinity in {self.stored[key]}: {_AGAIN}")
            if leaf == "weight_shape" and tuple(tensor.tolist()) != shape:
                raise QATError(f"{self.files[key]} gives {layer} the wrong shape: {_AGAIN}")
