import pytest
import torch

from hf_qat.grid.quantize import fake_quantize, learned_scale
from hf_qat.grid.scales import min_max_grid
from hf_qat.grid.scheme import Scheme
from hf_qat.kernels import compiling, fake_quant
from hf_qat.layers import trainable
from tests import tiny
from tests.kernels.compiler import needs_compiler
from tests.tiny import assert_same


def both_ways(scheme, transposed, device, dtype=torch.float32, rows=200):
    torch.manual_seed(0)
    weight = torch.randn(384, rows, device=device).T
    weight = weight if transposed else weight.contiguous()
    step, zero = min_max_grid(0.7 * weight, scheme)
    weight[:, 0] = 0.5 * step[:, 0]  # a tie
    leaves = [weight.requires_grad_(), (1.1 * step).bfloat16().float().requires_grad_()]
    grad = torch.randn(weight.shape, device=device).to(dtype)
    results = (
        fake_quant.fused_fake_quantize(*leaves, zero, scheme, step, dtype),
        fake_quantize(*leaves, zero, scheme, step).to(dtype),
    )
    return [(result, *torch.autograd.grad(result, leaves, grad)) for result in results]


@needs_compiler
@pytest.mark.parametrize(
    ("scheme", "transposed", "dtype"),
    [(Scheme(4, 64), False, torch.float32), (Scheme(3, 32, False), True, torch.bfloat16)],
    ids=str,
)
def test_the_compiled_kernels_match_the_reference(scheme, transposed, dtype, device):
    fused, plain = both_ways(scheme, transposed, device, dtype)
    assert device.type in compiling.FUSING_DEVICES
    assert_same(fused[0], plain[0])
    torch.testing.assert_close(fused[1:], plain[1:], atol=1e-4, rtol=1e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        both_ways(scheme, transposed, device, dtype, rows=300)


@needs_compiler
@pytest.mark.parametrize("transposed", [False, True])
def test_the_compiled_layer_matches_the_reference(transposed, device):
    torch.manual_seed(0)
    scheme, weight = Scheme(4, 64), torch.randn(384, 200, device=device).T
    weight = weight if transposed else weight.contiguous()
    step, _ = min_max_grid(0.7 * weight, scheme)
    log_gain = 0.1 * torch.randn_like(step)
    log_gain[0] = -30  # below the smallest scale
    inputs, bias, grad = (torch.randn(shape, device=device) for shape in [(5, 384), (200,), (5, 200)])
    leaves = [each.requires_grad_() for each in (inputs, weight, log_gain, bias)]
    results = (
        fake_quant.quantized_linear(inputs, weight, log_gain, None, scheme, step, bias),
        inputs @ fake_quantize(weight, learned_scale(step, log_gain), None, scheme, step).T + bias,
    )
    fused, plain = [(result, *torch.autograd.grad(result, leaves, grad)) for result in results]
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)
    assert not fused[3][0].any()
    assert device.type in compiling.FUSING_DEVICES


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
    monkeypatch.setattr(fake_quant, "_SMALLEST_FUSED", 0)
    monkeypatch.setattr(compiling, "_compiled", lambda kernel: kernel)
    monkeypatch.setattr(trainable, "project", None)
    torch.testing.assert_close(gradients(), expected)


def test_without_a_compiler_it_falls_back_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "FUSING_DEVICES", {"cpu"})
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        for _ in range(2):
            torch.testing.assert_close(*both_ways(Scheme(8, -1, False), False, "cpu", torch.float16))
    assert caplog.text.count("cannot be compiled") == 1
    assert "C++ compiler" in caplog.text
