import itertools

import pytest
import torch

from hf_qat.grid.quantize import MAX_SCALE, MIN_SCALE, dequantize, fake_quantize, quantize, round_scale
from hf_qat.grid.scales import min_max_grid, search_grid
from hf_qat.grid.scheme import Scheme
from tests.tiny import assert_same

SCHEMES = [Scheme(*fields) for fields in itertools.product((2, 3, 4, 8), (32, -1), (True, False))]
every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def random_weights():
    for seed in range(8):
        generator = torch.Generator().manual_seed(seed)
        rows, groups = torch.randint(1, 6, (2,), generator=generator).tolist()
        weight = torch.randn(rows, 32 * groups, generator=generator)
        yield (weight + seed % 3 - 1) * 10.0 ** (seed % 4 - 2)


@every_scheme
def test_forward_is_the_dequantized_codes_and_a_fixed_point(scheme):
    for weight in random_weights():
        scale, zero = min_max_grid(weight, scheme)
        codes = quantize(weight, scale, zero, scheme)
        on_grid = fake_quantize(weight, scale, zero, scheme)
        assert scheme.min_code <= codes.min() <= codes.max() <= scheme.max_code
        assert_same(on_grid, dequantize(codes, scale, zero))
        assert_same(quantize(on_grid, scale, zero, scheme), codes)


@every_scheme
def test_each_weight_gets_its_nearest_level(scheme):
    for weight in random_weights():
        scale, zero = min_max_grid(weight, scheme)
        codes = range(scheme.min_code, scheme.max_code + 1)
        levels = torch.stack([dequantize(torch.full_like(weight, code), scale, zero) for code in codes])
        error = (fake_quantize(weight, scale, zero, scheme) - weight).abs()
        torch.testing.assert_close(error, (levels - weight).abs().amin(0))


@every_scheme
def test_values_and_gradients_match_torch(scheme):
    for weight in random_weights():
        scale, zero = min_max_grid(weight * 0.7, scheme)  # so that some weights are clipped
        upstream = torch.randn_like(weight)
        ours, theirs = weight.clone().requires_grad_(), weight.clone().requires_grad_()
        zeros = (torch.zeros_like(scale) if zero is None else zero).flatten().int()
        expected = torch.fake_quantize_per_channel_affine(
            theirs.view(scale.numel(), -1), scale.flatten(), zeros, 0, scheme.min_code, scheme.max_code
        ).view_as(weight)
        actual = fake_quantize(ours, scale, zero, scheme)
        assert_same(actual, expected)
        actual.backward(upstream)
        expected.backward(upstream)
        assert_same(ours.grad, theirs.grad)


@every_scheme
def test_scale_gradient_is_exact_at_fixed_codes(scheme):
    weight = next(random_weights())
    scale, zero = min_max_grid(weight, scheme)
    codes, upstream = quantize(weight, scale, zero, scheme), torch.randn_like(weight)
    ours, plain = scale.clone().requires_grad_(), scale.clone().requires_grad_()
    fake_quantize(weight, ours, zero, scheme).backward(upstream)
    levels = codes.view(*scale.shape, -1) - (0 if zero is None else zero[..., None])
    (levels * plain[..., None]).view_as(weight).backward(upstream)
    torch.testing.assert_close(ours.grad, plain.grad)


def test_scales_are_positive_and_exact_in_both_16_bit_formats():
    scales = round_scale(torch.cat([torch.logspace(-12, 9, 5000), torch.tensor([0.0, -1.0])]))
    assert (scales.min(), scales.max()) == (MIN_SCALE, MAX_SCALE)
    assert_same(scales.half().float(), scales)
    assert_same(scales.bfloat16().float(), scales)


@every_scheme
def test_search_beats_min_max_by_its_own_measure(scheme):
    torch.manual_seed(0)
    weight, importance = torch.randn(64, 128), torch.rand(128) ** 4

    def error(scale, zero):
        return ((fake_quantize(weight, scale, zero, scheme) - weight).square() * importance).sum(-1)

    searched, plain = error(*search_grid(weight, importance, scheme)), error(*min_max_grid(weight, scheme))
    assert (searched <= plain * 1.00001).all()
    assert searched.sum() < 0.9 * plain.sum()
