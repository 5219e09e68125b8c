"""Each layout and kernel of packed weights, against a float product on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from benchmarks.gpu_check.bench import CPU, DTYPES, Bench, Checks, Figure
from benchmarks.gpu_check.comparing import TOLERANCE, differing, relative_error, worst
from hf_qat.grids.activations import DYNAMIC, fake_quantize_inputs
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.quantize import quantize
from hf_qat.grids.scheme import NAMED_GRIDS, QuantizedWeight, Scheme
from hf_qat.kernels.packed_weight import PackedWeight

_ROWS = 100
# CUDA's INT4 tiles differ by whether 128, 64 or only 32 divides the width.
_CASES = [
    (Scheme(IntegerGrid(4, 128)), 2048, "int4pack_mm"),
    (Scheme(IntegerGrid(4, 64, symmetric=False)), 192, "int4pack_mm"),
    (Scheme(IntegerGrid(4, 32)), 96, "int4pack_mm"),
    (Scheme(IntegerGrid(4, -1)), 512, "int4pack_mm"),
    (Scheme(IntegerGrid(3, 32)), 128, "int4pack_mm"),
    (Scheme(IntegerGrid(8, -1)), 192, "int8pack_mm"),
    (Scheme(IntegerGrid(8, -1), DYNAMIC), 192, "_int_mm"),
    (Scheme(IntegerGrid(8, 64, symmetric=False)), 192, None),
    (Scheme(IntegerGrid(3, 16)), 192, None),
    (Scheme(IntegerGrid(2, 16)), 192, None),
    (Scheme(IntegerGrid(5, 12)), 192, None),
    *((Scheme(grid), 256, None) for grid in NAMED_GRIDS.values()),
]


class KernelCalls(TorchFunctionMode):
    """Notes the dtype of the inputs at each call of a function with `part` in its name."""

    def __init__(self, part: str) -> None:
        self._part = part
        self.dtypes: list[torch.dtype] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._part in function.__name__:
            self.dtypes.append(args[0].dtype)
        return function(*args, **kwargs or {})


def checks(bench: Bench, grids: str) -> Checks:
    cases = [case for case in _CASES if (case[0].grid.name == "int") == (grids == "int")]
    return {str(case[0]): partial(_scheme, bench, *case) for case in cases}


def _scheme(bench: Bench, scheme: Scheme, width: int, kernel: str | None) -> Iterator[Figure]:
    torch.manual_seed(0)
    floats = torch.randn(_ROWS, width) / width**0.5
    params = scheme.grid.round_to_nearest(floats)
    weight = QuantizedWeight(quantize(floats, scheme.grid.rounding_scales(params)), params, scheme)
    exact, shares, wrong = weight.dequantize(), [], 0
    for precision, dtype in DTYPES.items():
        packed = PackedWeight(weight.to(bench.device), dtype, may_widen=True)
        for tokens in 1, 3, 17, 200:
            inputs = torch.randn(tokens, width).to(dtype)
            actual = packed.matmul(inputs.to(bench.device))
            if actual.dtype != dtype:
                raise TypeError(f"The product of {tokens} tokens is in {actual.dtype}, not {dtype}.")
            rounded = fake_quantize_inputs(inputs.float(), None, DYNAMIC) if scheme.activations else inputs
            shares.append(relative_error(actual, rounded.float() @ exact.T) / (TOLERANCE[precision] / 4))
        wrong += differing(packed.expanded(), exact.to(dtype))
        if not scheme.activations:
            wrong += differing(packed.matmul(torch.eye(width).to(bench.device, dtype)).T, exact.to(dtype))
        wrong += differing(packed.to(CPU).quantized().codes, weight.codes)
    yield Figure("Worst error of a product, over its dtype's tolerance", worst(shares), 1)

    table, rows = (
        PackedWeight(weight, torch.float32),
        torch.tensor([[0, 99, 31], [32, 64, 0]]),
    )
    wrong += differing(table.to(bench.device).lookup(rows.to(bench.device)), exact[rows])
    yield Figure("Values that differ when expanded, moved or looked up", wrong, 0)

    if kernel is not None and (kernel != "int8pack_mm" or bench.device == CPU):  # Triton's is quicker
        packed = PackedWeight(weight, torch.bfloat16, may_widen=True).to(bench.device)
        with KernelCalls(kernel) as calls:
            packed.matmul(torch.ones(1, width, dtype=torch.bfloat16, device=bench.device))
        yield Figure(f"Steps of decoding that miss {kernel}", int(not calls.dtypes), 0)
