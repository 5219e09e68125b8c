import itertools

import pytest
import torch

from hf_qat.grids.integer import MAX_SCALE, MIN_SCALE, IntegerGrid
from hf_qat.grids.latent import LatentState, compact
from hf_qat.grids.quantize import dequantize, fake_quantize, from_positions, positions, quantize
from hf_qat.grids.scheme import NAMED_GRIDS
from tests.tiny import assert_same

INTEGERS = [IntegerGrid(*fields) for fields in itertools.product((2, 3, 4, 8), (32, -1), (True, False))]
INTEGERS += [IntegerGrid(5, 32), IntegerGrid(6, 32, False), IntegerGrid(3, 32, signed_scales=True)]
every_grid = pytest.mark.parametrize("grid", [*INTEGERS, *NAMED_GRIDS.values()], ids=str)


def random_weights(grid):
    for seed in range(8):
        generator = torch.Generator().manual_seed(seed)
        rows, blocks = torch.randint(1, 6, (2,), generator=generator).tolist()
        weight = torch.randn(rows, max(32, grid.block_size) * blocks, generator=generator)
        yield (weight + seed % 3 - 1) * 10.0 ** (seed % 4 - 2)


def on_grid(weight, grid, params):
    return fake_quantize(weight, grid.scales(params), grid.rounding_scales(params))


def every_level(weight, scales):
    codes = range(scales.levels.min_code, scales.levels.max_code + 1)
    return torch.stack([dequantize(torch.full_like(weight, code), scales) for code in codes])


@every_grid
def test_forward_is_the_dequantized_codes_and_a_fixed_point(grid):
    for weight in random_weights(grid):
        params = grid.round_to_nearest(weight)
        scales, rounded = grid.scales(params), on_grid(weight, grid, params)
        codes = quantize(weight, scales)
        assert grid.levels.min_code <= codes.min() <= codes.max() <= grid.levels.max_code
        assert_same(rounded, dequantize(codes, scales))
        assert_same(quantize(rounded, scales), codes)


@every_grid
def test_each_weight_gets_its_nearest_level(grid):
    for weight in random_weights(grid):
        params = grid.round_to_nearest(weight)
        error = (on_grid(weight, grid, params) - weight).abs()
        torch.testing.assert_close(error, (every_level(weight, grid.scales(params)) - weight).abs().amin(0))


@every_grid
def test_a_code_is_a_rounded_position(grid):
    for weight in random_weights(grid):
        scales = grid.scales(grid.round_to_nearest(0.7 * weight))
        places = positions(weight, scales)
        inside = places.clamp(grid.levels.min_code, grid.levels.max_code)
        assert (inside - quantize(weight, scales)).abs().max() < 0.5001
        torch.testing.assert_close(
            from_positions(places, scales), weight, atol=1e-5 * weight.abs().max(), rtol=0
        )


@pytest.mark.parametrize("grid", INTEGERS, ids=str)
def test_values_and_gradients_match_torch(grid):
    for weight in random_weights(grid):
        params = scale, zero, *_ = grid.round_to_nearest(weight * 0.7)  # so that some weights are clipped
        upstream, limits = torch.randn_like(weight), (grid.levels.min_code, grid.levels.max_code)
        ours, theirs = weight.clone().requires_grad_(), weight.clone().requires_grad_()
        zeros = (torch.zeros_like(scale) if zero is None else zero).flatten().int()
        expected = torch.fake_quantize_per_channel_affine(
            theirs.view(scale.numel(), -1), scale.flatten(), zeros, 0, *limits
        ).view_as(weight)
        actual = on_grid(ours, grid, params)
        assert_same(actual, expected)
        actual.backward(upstream)
        expected.backward(upstream)
        assert_same(ours.grad, theirs.grad)


@every_grid
def test_the_gradient_reaches_all_weights_but_the_clipped(grid):
    weight = next(random_weights(grid)).requires_grad_()
    params = grid.round_to_nearest(0.5 * weight.detach())
    on_grid(weight, grid, params).sum().backward()
    levels = every_level(weight.detach(), grid.scales(params)).sort(0).values
    lowest, highest = 1.5 * levels[0] - 0.5 * levels[1], 1.5 * levels[-1] - 0.5 * levels[-2]
    assert_same(weight.grad, ((lowest < weight) & (weight < highest)).float())
    assert 0 < weight.grad.mean() < 1


@every_grid
def test_gains_have_the_exact_gradient_at_fixed_codes(grid):
    weight = next(random_weights(grid))
    params, upstream = grid.round_to_nearest(weight), torch.randn_like(weight)
    learned = [name for name, spec in grid.specs.items() if spec.is_learned]
    gains = {name: torch.zeros_like(getattr(params, name), requires_grad=True) for name in learned}
    frozen = grid.scales(params)
    ours = fake_quantize(
        weight, grid.scales(grid.with_gains(params, *map(gains.get, ["scale", "minimum"]))), frozen
    )
    assert ours.requires_grad == bool(learned)

    def each_weight(values):
        return values.repeat_interleave(weight.shape[1] // values.shape[1], 1)

    offset = 0 if frozen.offset is None else each_weight(frozen.offset)
    parts = {"scale": ours.detach() + offset, "minimum": -offset}
    for name, gain in gains.items():
        plain = (parts[name] * each_weight(gain.exp()) * upstream).sum()
        actual = torch.autograd.grad(ours, gain, upstream, retain_graph=True)
        torch.testing.assert_close(actual, torch.autograd.grad(plain, gain))


def test_integer_scales_are_positive_and_exact_in_both_16_bit_formats():
    values = torch.cat([torch.logspace(-12, 9, 5000), torch.tensor([0.0, -1.0])])
    scales = IntegerGrid(4, 32).specs["scale"].round(values)
    assert (scales.min(), scales.max()) == (MIN_SCALE, MAX_SCALE)
    assert_same(scales.half().float(), scales)
    assert_same(scales.bfloat16().float(), scales)


@every_grid
def test_search_beats_round_to_nearest_by_its_own_measure(grid):
    torch.manual_seed(0)
    weight, importance = torch.randn(64, 256), torch.rand(256) ** 4

    def error(params):
        return ((on_grid(weight, grid, params) - weight).square() * importance).sum(-1)

    searched, plain = error(grid.fit(weight, importance)), error(grid.round_to_nearest(weight))
    assert (searched <= plain * 1.00001).all()
    assert searched.sum() < (0.99 if grid.name == "mxfp4" else 0.9) * plain.sum()  # it has few scales


@every_grid
def test_rows_are_fitted_alike_whole_and_in_bands(grid):
    torch.manual_seed(0)
    weight, importance = torch.randn(6, 256) * torch.logspace(-2, 0, 6)[:, None], torch.rand(256)
    shared = grid.fit_shared([weight])
    band, whole = grid.fit(weight[:2], importance, shared), grid.fit(weight, importance)
    assert_same(band.by_name(), whole.map(lambda each: each[:2]).by_name())


@every_grid
@pytest.mark.parametrize("size", [0, 1e-30, 1e-7, 1e-4, 1, 1e9])
def test_zeros_and_extremes_give_storable_parameters_and_finite_gradients(grid, size):
    torch.manual_seed(0)
    weight = size * torch.randn(4, 512)
    weight[0], weight[1, :32], weight[2, 5], weight[3, :256] = 0, 0, 1000 * size, -size
    params = grid.fit(weight, torch.ones(512))
    for name, values in params.by_name().items():
        assert_same(values.to(grid.specs[name].dtype).float(), values)
    rounded = on_grid(weight.requires_grad_(), grid, params)
    rounded.sum().backward()
    assert rounded.isfinite().all() and weight.grad.isfinite().all()
    assert not rounded[0].any()
    assert_same(rounded, dequantize(quantize(weight, grid.rounding_scales(params)), grid.scales(params)))


@every_grid
def test_a_byte_keeps_the_code_and_the_place_within_it(grid):
    torch.manual_seed(0)
    weight = torch.randn(50, 256)
    params = grid.round_to_nearest(0.9 * weight)
    scales = grid.rounding_scales(params)
    restored = LatentState(compact(weight, grid, params), None, None, *params, None, None).latent(grid)
    assert_same(quantize(restored, scales), quantize(weight, scales))
    moved = (positions(restored, scales) - positions(weight, scales)).abs()
    assert moved.quantile(0.8) <= 0.5 / 2 ** (8 - grid.bits)


def test_the_update_is_the_same_number_however_it_is_summed():
    torch.manual_seed(0)
    lora_a, lora_b = torch.randn(256, 200), torch.randn(300, 256) * torch.rand(300, 1) ** 8

    def update(lora_b, lora_a):
        tensors = {"weight": torch.zeros(len(lora_b), 200), "lora_a": lora_a, "lora_b": lora_b}
        return LatentState.of(tensors).latent(IntegerGrid(4, -1))

    whole, order = update(lora_b, lora_a), torch.randperm(256)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(update(lora_b[:3, order], lora_a[order]), whole[:3])
    assert (whole - lora_b @ lora_a).norm() < 0.01 * whole.norm()
