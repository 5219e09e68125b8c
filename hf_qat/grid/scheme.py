"""The shape of one layer's grid."""

from dataclasses import dataclass

from hf_qat.errors import QATError

BIT_WIDTHS = (2, 3, 4, 8)
# A table, because torch 2.11 cannot compile a shift by a variable.
_LARGEST_CODE = {bits: (1 << (bits - 1)) - 1 for bits in BIT_WIDTHS}
PER_CHANNEL = -1
DYNAMIC, STATIC = "int8", "int8-static"


def check_bits(bits: object, name: str = "bits") -> None:
    if type(bits) is not int or bits not in BIT_WIDTHS:
        raise QATError(f"{name}={bits!r} is not supported: use 2, 3, 4 or 8.")


def check_group_size(group_size: object, name: str = "group_size") -> None:
    if type(group_size) is not int or (group_size < 2 and group_size != PER_CHANNEL):
        raise QATError(
            f"{name}={group_size!r} cannot work: use a size such as 32, 64 or 128, -1 for per channel, "
            "or 'auto'."
        )


@dataclass(frozen=True)
class Scheme:
    """weight = scale * (code - zero), with one scale and zero for each group of a row's inputs."""

    bits: int
    group_size: int
    symmetric: bool = True
    activations: str | None = None
    """How the layer's inputs are quantized: DYNAMIC, STATIC or not at all."""

    def __post_init__(self) -> None:
        check_bits(self.bits)
        check_group_size(self.group_size)

    @property
    def min_code(self) -> int:
        return -self.max_code - 1

    @property
    def max_code(self) -> int:
        return _LARGEST_CODE[self.bits]

    @property
    def is_w8a8(self) -> bool:
        """Whether one integer product, scaled afterwards, gives the layer's output."""
        return bool(self.activations) and (self.bits, self.group_size, self.symmetric) == (
            8,
            PER_CHANNEL,
            True,
        )

    def fits(self, width: int) -> bool:
        return self.group_size == PER_CHANNEL or width % self.group_size == 0

    def groups(self, width: int) -> int:
        """How many groups a row of `width` inputs has."""
        return 1 if self.group_size == PER_CHANNEL else width // self.group_size

    def __str__(self) -> str:
        groups = "per channel" if self.group_size == PER_CHANNEL else f"groups of {self.group_size}"
        inputs = f", {self.activations} activations" if self.activations else ""
        return f"INT{self.bits}, {groups}, {'symmetric' if self.symmetric else 'asymmetric'}{inputs}"
