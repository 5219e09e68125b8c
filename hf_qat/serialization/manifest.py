"""What a saved model says about itself, in the `quantization_config` of its config.json."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hf_qat.errors import QATError
from hf_qat.grids.activations import DYNAMIC, DYNAMIC_V1
from hf_qat.grids.grid import Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme

FORMAT_VERSION = 3
"""The newest version of the saved format that this hf_qat reads and writes."""
MANIFEST_KEY = "hf_qat"
TRAINABLE_METHOD = "hf_qat"
PACKED_METHOD = "hf_qat_packed"
SERVERS_ONLY = "for vLLM or hf_qat.load_packed only"
"""A `quantization_status` that vLLM ignores and transformers refuses, for files that it would misread."""

FileFormat = Literal["compressed-tensors", "int-quantized", "packed", "checkpoint"]
"""How a file stores quantized layers: in compressed-tensors' two ways, in ours, or as latent weights."""


@dataclass(frozen=True)
class Manifest:
    """How each layer of a saved model is quantized and stored, and where the model came from."""

    layout: FileFormat
    schemes: dict[str, Scheme]
    tied_to: dict[str, str]
    """Layers that are not stored, because they use another's weight."""
    left_in_float: dict[str, str]
    dtype: str
    """The dtype of the float tensors in the finished model. A checkpoint holds them in fp32."""
    base_model: str | None
    """The float model that this one descends from."""
    settings: dict[str, Any] = field(default_factory=dict)
    version: int = 1
    """The lowest format version that can hold the model, so that earlier releases read what they can."""
    carried: list[str] = field(default_factory=list)
    """The stored tensors that the architecture does not model. Version 1 has none."""

    def __post_init__(self) -> None:
        # Readers of earlier versions ignore the fields of a scheme that they do not know.
        if not all(_is_in_version_1(scheme.grid) for scheme in self.schemes.values()):
            vars(self)["version"] = max(self.version, 3)

    @property
    def is_compressed_tensors(self) -> bool:
        """Whether stock transformers loads it, with the compressed-tensors package."""
        return self.layout in ("compressed-tensors", "int-quantized")

    def to_dict(self) -> dict[str, Any]:
        groups = []
        for scheme, names in self.layers_by_scheme().items():
            grid = asdict(scheme.grid) if isinstance(scheme.grid, IntegerGrid) else {"grid": scheme.grid.name}
            if not grid.get("signed_scales"):
                grid.pop("signed_scales", None)
            activations = scheme.activations
            if self.version == 1 and activations == DYNAMIC_V1:
                activations = DYNAMIC
            groups.append({**grid, "activations": activations, "layers": names})
        fields = {**asdict(self), "schemes": groups}
        if self.version == 1:
            del fields["carried"]
        return {"format_version": fields.pop("version"), **fields}

    def layers_by_scheme(self) -> dict[Scheme, list[str]]:
        groups: dict[Scheme, list[str]] = {}
        for name, scheme in self.schemes.items():
            groups.setdefault(scheme, []).append(name)
        return groups

    @classmethod
    def from_config(cls, config: dict[str, Any], source: str) -> "Manifest | None":
        """The manifest in the contents of a config.json; None for a float model."""
        text_config = config.get("text_config") or {}
        if not (quantization := config.get("quantization_config") or text_config.get("quantization_config")):
            return None
        if MANIFEST_KEY not in quantization and quantization.get("quant_method") == TRAINABLE_METHOD:
            raise QATError(
                f"{source} has the settings of a QATConfig, but hf_qat did not save it: if it is a float "
                "model built from a prepared one's config, delete quantization_config from its config.json."
            )
        if MANIFEST_KEY not in quantization:
            raise QATError(
                f"{source} is an export, or already quantized by another tool "
                f"({quantization.get('quant_method', 'unnamed method')}): use the model it was made from."
            )
        if quantization[MANIFEST_KEY] is None:  # the text config's copy, which dequantizing leaves behind
            return None
        try:
            fields = dict(quantization[MANIFEST_KEY])
            version = fields.pop("format_version")
            if version not in range(1, FORMAT_VERSION + 1):
                raise QATError(
                    f"The config.json of {source} has format version {version}, and this hf_qat reads "
                    f"up to {FORMAT_VERSION}: upgrade it."
                )
            groups = fields.pop("schemes")
            schemes = {name: _scheme(group, version, source) for group in groups for name in group["layers"]}
            return cls(schemes=schemes, version=version, **fields)
        except (KeyError, TypeError) as error:
            raise QATError(
                f"The config.json of {source} is damaged ({error!r}): restore the file."
            ) from error


def is_for_servers(config: dict[str, Any]) -> bool:
    """Whether the contents of a config.json keep stock transformers from loading the model."""
    return (config.get("quantization_config") or {}).get("quantization_status") == SERVERS_ONLY


def _is_in_version_1(grid: Grid) -> bool:
    return isinstance(grid, IntegerGrid) and grid.bits in (2, 3, 4, 8) and not grid.signed_scales


def _scheme(group: dict[str, Any], version: int, source: str) -> Scheme:
    activations = group.get("activations")
    activations = DYNAMIC_V1 if version == 1 and activations == DYNAMIC else activations
    if "grid" not in group:
        fields = group["bits"], group["group_size"], group["symmetric"], group.get("signed_scales", False)
        return Scheme(IntegerGrid(*fields), activations)
    if group["grid"] not in NAMED_GRIDS:
        raise QATError(
            f"{source} has the grid {group['grid']!r}, which this hf_qat does not know: upgrade it."
        )
    return Scheme(NAMED_GRIDS[group["grid"]], activations)
