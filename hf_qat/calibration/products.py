"""Sums of products of `[tokens, width]` activations, in fp32."""

from typing import Any

import torch
from torch import Tensor

from hf_qat.kernels.device import ambient_dtype, computing_in, fastest_dtype

_BAND = 256


class Gram:
    """The sum of `rows.T @ rows`. It works out one triangle, a band at a time, so no copy of it is made.

    `rough` is quicker under bf16 autocast, and will do for a matrix that is damped a lot.
    """

    def __init__(self, width: int, device: torch.device, rough: bool = False) -> None:
        self.upper = torch.zeros(width, width, device=device)
        self._rough = rough

    def add(self, rows: Tensor) -> None:
        in_bf16 = _is_in_bf16(rows.device)
        rows = rows.bfloat16() if in_bf16 else rows.float()
        columns = rows.T.contiguous()
        with computing_in(torch.float32, rows.device):
            for band in self._bands():
                left, right, total = columns[band], columns[band.start :].T, self.upper[band, band.start :]
                total += (rounded := left @ right)
                # A bf16 product is summed in fp32 and then rounded. A second one recovers what that lost.
                if in_bf16 and not self._rough:
                    total += torch.addmm(rounded, left, right, beta=-1)

    def matrix(self) -> Tensor:
        """Fills in the other triangle."""
        for band in self._bands():
            self.upper[band.stop :, band] = self.upper[band, band.stop :].T
        return self.upper

    def _bands(self) -> list[slice]:
        size = _BAND if self.upper.is_cpu else 16 * _BAND
        return [slice(start, start + size) for start in range(0, len(self.upper), size)]


def add_to(sums: dict[Any, Gram], key: object, rows: Tensor, rough: bool = False) -> None:
    if key not in sums:
        sums[key] = Gram(rows.shape[-1], rows.device, rough)
    sums[key].add(rows)


def rough_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, in bf16 under its autocast."""
    dtype = torch.bfloat16 if _is_in_bf16(left.device) else torch.float32
    with computing_in(torch.float32, left.device):
        return left.to(dtype).T.contiguous() @ right.to(dtype)


def _is_in_bf16(device: torch.device) -> bool:
    return ambient_dtype(device) == fastest_dtype(device) == torch.bfloat16
