import pytest
import torch

from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.latent import compact, expand
from hf_qat.grids.quantize import fake_quantize, grouped
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.kernels import compiling, fake_quant
from hf_qat.layers import trainable
from tests import tiny
from tests.kernels.compiler import needs_compiler
from tests.tiny import assert_same


def case(grid, transposed, device, rows=200):
    """A weight with clipped values and ties, its grid's parameters, and gains on those that learn."""
    torch.manual_seed(0)
    weight = torch.randn(512, rows, device=device).T
    weight = weight if transposed else weight.contiguous()
    params = grid.round_to_nearest(0.7 * weight)
    scales = grid.scales(params)
    tie = sum(grid.levels.value(torch.tensor([0.0, 1.0]))).item() / 2
    grouped(weight, scales.step.shape[1])[..., 0] = scales.from_steps(torch.full_like(scales.step, tie))
    gains = [
        (0.1 * torch.randn_like(params.scale)).requires_grad_()
        if name in grid.specs and grid.specs[name].is_learned
        else None
        for name in ("scale", "minimum")
    ]
    return weight.requires_grad_(), params, gains


def both_ways(grid, transposed, device, dtype=torch.float32, rows=200):
    weight, params, gains = case(grid, transposed, device, rows)
    scales = grid.scales(grid.with_gains(params, *gains)), grid.rounding_scales(params)
    leaves = [weight, *(gain for gain in gains if gain is not None)]
    grad = torch.randn(weight.shape, device=device).to(dtype)
    results = fake_quant.fused_fake_quantize(weight, *scales, dtype), fake_quantize(weight, *scales).to(dtype)
    return [(result, *torch.autograd.grad(result, leaves, grad, retain_graph=True)) for result in results]


@needs_compiler
@pytest.mark.parametrize(
    ("grid", "transposed", "dtype"),
    [
        (IntegerGrid(4, 64), False, torch.float32),
        (IntegerGrid(3, 32, False), True, torch.bfloat16),
        (NAMED_GRIDS["iq4_nl"], False, torch.float32),
        (NAMED_GRIDS["q4_k"], True, torch.float32),
    ],
    ids=str,
)
def test_the_compiled_kernels_match_the_reference(grid, transposed, dtype, device):
    fused, plain = both_ways(grid, transposed, device, dtype)
    assert device.type in compiling.FUSING_DEVICES
    assert_same(fused[0], plain[0])
    torch.testing.assert_close(fused[1:], plain[1:], atol=1e-4, rtol=1e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        both_ways(grid, transposed, device, dtype, rows=300)


@needs_compiler
@pytest.mark.parametrize(
    ("grid", "transposed"),
    [(IntegerGrid(4, 64), False), (IntegerGrid(4, 64), True), (NAMED_GRIDS["nvfp4"], False)],
    ids=str,
)
def test_the_compiled_layer_matches_the_reference(grid, transposed, device):
    weight, params, (log_gain, _) = case(grid, transposed, device)
    inputs, bias, grad = (torch.randn(shape, device=device) for shape in [(5, 512), (200,), (5, 200)])
    leaves = [weight, inputs.requires_grad_(), bias.requires_grad_()]
    if log_gain is not None:
        log_gain.detach()[0] = -30  # below the smallest scale
        leaves.append(log_gain)
    scales = grid.scales(grid.with_gains(params, log_gain, None)), grid.rounding_scales(params)
    results = (
        fake_quant.quantized_linear(inputs, weight, *scales, bias),
        inputs @ fake_quantize(weight, *scales).T + bias,
    )
    fused, plain = [
        (result, *torch.autograd.grad(result, leaves, grad, retain_graph=True)) for result in results
    ]
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)
    assert log_gain is None or not fused[-1][0].any()
    assert device.type in compiling.FUSING_DEVICES


def assert_a_compact_base_matches_its_float_weight(grid, transposed, device):
    weight, params, gains = case(grid, transposed, device)
    scales = grid.scales(grid.with_gains(params, *gains)), grid.rounding_scales(params)
    base = compact(weight.detach(), grid, params)
    assert_same(fake_quant.fused_expand(base, scales[1]), expand(base, scales[1]))
    results = fake_quant.fused_fake_quantize(base, *scales, torch.float32), fake_quantize(weight, *scales)
    assert_same(*results)
    if leaves := [gain for gain in gains if gain is not None]:
        grad = torch.randn_like(weight)
        grads = [torch.autograd.grad(result, leaves, grad, retain_graph=True) for result in results]
        torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-5)


@needs_compiler
def test_the_compiled_kernels_read_a_compact_base(device):
    assert_a_compact_base_matches_its_float_weight(NAMED_GRIDS["iq4_nl"], False, device)
    assert device.type in compiling.FUSING_DEVICES


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "grid", [IntegerGrid(8, -1), IntegerGrid(3, 32, False), *NAMED_GRIDS.values()], ids=str
)
def test_the_kernels_read_a_compact_base_in_every_grid(grid, transposed, monkeypatch):
    monkeypatch.setattr(compiling, "_compiled", lambda kernel: kernel)
    assert_a_compact_base_matches_its_float_weight(grid, transposed, "cpu")


def test_a_kernel_may_have_more_variants_than_torch_allows(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def kernel(values, name):
        return values + len(name)

    monkeypatch.setattr(compiling, "FUSING_DEVICES", {"cpu"})
    monkeypatch.setattr(torch, "compile", lambda kernel, **options: compile(kernel, backend=backend))
    limit = torch.compiler.config.recompile_limit
    for length in range(limit + 2):
        assert compiling.run_fused(kernel, torch.zeros(()), "x" * length) == length
    assert (len(graphs), torch.compiler.config.recompile_limit) == (limit + 2, limit)


@pytest.mark.parametrize("architecture", ["llama-untied", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_large_layers_get_the_gradients_of_small_ones(architecture, autocast, prepare, monkeypatch):
    model = tiny.disturb(prepare(architecture, symmetric=False))
    learned = [each for each in model.parameters() if each.requires_grad]

    def gradients():
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = model(input_ids=tiny.tokens(), labels=tiny.tokens()).loss
        return loss, *torch.autograd.grad(loss, learned)

    expected = gradients()
    monkeypatch.setattr(compiling, "SMALLEST_FUSED", 0)
    monkeypatch.setattr(compiling, "_compiled", lambda kernel: kernel)
    monkeypatch.setattr(trainable, "project", None)
    torch.testing.assert_close(gradients(), expected)


def test_without_a_compiler_it_falls_back_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "FUSING_DEVICES", {"cpu"})
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        for _ in range(2):
            torch.testing.assert_close(*both_ways(IntegerGrid(8, -1, False), False, "cpu", torch.float16))
    assert caplog.text.count("cannot be compiled") == 1
    assert "C++ compiler" in caplog.text
