"""The Triton kernels give their references' results. Without a GPU they run in Triton's interpreter."""

import pytest
import torch

from benchmarks.gpu_check.stages.rounding import example, fit_and_round
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme
from hf_qat.kernels import compiling, feedback
from hf_qat.kernels.dequantize import TritonWeights
from hf_qat.kernels.device import default_device
from hf_qat.kernels.layouts import CudaInt4Layout, Int8Layout, PlainLayout
from tests.tiny import assert_same, round_to_nearest

pytest.importorskip("triton", reason="Triton is built for Linux alone")
DEVICE = default_device()
INTEGERS = [(2, 8), (3, 32, False), (4, 64, True, True), (5, 16), (6, 64), (8, -1), (8, 64, False)]


@pytest.mark.parametrize(
    ("grid", "batch", "width"),
    [
        (IntegerGrid(3, 8, False), 2, 136),
        (IntegerGrid(4, 64, signed_scales=True), 1, 64),
        (NAMED_GRIDS["nvfp4"], 2, 32),
        (NAMED_GRIDS["q4_k"], 1, 256),
    ],
    ids=str,
)
def test_rounding_gives_the_codes_of_the_reference(grid, batch, width, monkeypatch):
    inputs, weight = example(grid, batch, 2, width, DEVICE)
    monkeypatch.setattr(compiling, "FUSING_DEVICES", set())
    expected = fit_and_round(grid, inputs, weight)
    monkeypatch.setattr(feedback, "_plain", feedback._in_triton)
    assert_same(fit_and_round(grid, inputs, weight), expected)


@pytest.mark.parametrize("grid", [*(IntegerGrid(*each) for each in INTEGERS), *NAMED_GRIDS.values()], ids=str)
def test_experts_are_read_exactly(grid):
    torch.manual_seed(0)
    weights = [round_to_nearest(each, Scheme(grid)).to(DEVICE) for each in torch.randn(2, 5, 1280)]
    layout = (Int8Layout if Int8Layout.takes(grid, 1280) else PlainLayout)(grid, 1280)
    stack = TritonWeights(layout, 5, [(layout.pack(each.codes), encoded(each)) for each in weights])
    exact = torch.stack([each.dequantize() for each in weights])
    assert_same(stack.expanded(torch.float32), exact)
    assert_same(stack.rows(slice(2, 64), torch.float32), exact[0, 2:])
    tokens, experts = torch.randn(2, 1280, device=DEVICE), torch.tensor([1, 0], device=DEVICE)
    expected = (exact[experts] @ tokens.unsqueeze(-1))[..., 0]
    torch.testing.assert_close(stack.multiply(tokens, experts), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("width", [96, 192, 256])
def test_torchs_tiles_are_read_as_their_layout_reads_them(width):
    torch.manual_seed(0)
    layout = CudaInt4Layout(grid := IntegerGrid(4, 32), width)
    shape = 2, width // (16 * layout.inner_tiles), 32, layout.inner_tiles // 2
    data = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=DEVICE)
    params = grid.round_to_nearest(torch.zeros(16, width, device=DEVICE)).map(torch.ones_like)
    actual = TritonWeights(layout, 16, [(data, params)]).expanded(torch.float32)[0]
    assert_same(actual, layout.rows(data, 0, 16).float())


def encoded(weight):
    specs = weight.scheme.grid.specs
    return weight.params._replace(
        **{name: each.to(specs[name].dtype) for name, each in weight.params.by_name().items()}
    )
