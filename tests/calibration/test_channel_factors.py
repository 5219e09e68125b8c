import pytest
import torch

from hf_qat.calibration.block import BlockStatistics
from hf_qat.calibration.channel_factors import awq_factors


@pytest.fixture
def layer(prepare):
    torch.manual_seed(0)
    layer = prepare(group_size=32).model.layers[0].mlp.up_proj
    layer.matrix.normal_()
    return layer


def factors_of(layer, input_sizes):
    statistics = BlockStatistics({layer: input_sizes.square().diag()}, {}, {layer: torch.eye(128)})
    return awq_factors([layer], statistics)


def test_of_columns_with_one_mean_square_those_with_outliers_shrink(layer):
    layer.matrix[:, ::8] **= 3
    layer.matrix.div_(layer.matrix.square().mean(0).sqrt())
    factors = factors_of(layer, torch.ones(64)).view(8, 8)
    assert factors[:, 0].max() < factors[:, 1:].min()


def test_no_one_strength_of_awq_leaves_less_error(layer):
    layer.matrix[:, ::8] **= 3
    input_sizes = torch.randn(64).exp()

    def error(factors):
        steps = (layer.matrix * factors).view(128, 2, 32).abs().amax(-1)
        return (steps.square() * (input_sizes / factors).square().view(2, 32).sum(-1)).sum()

    ratios = input_sizes / layer.matrix.square().mean(0).sqrt()
    assert error(factors_of(layer, input_sizes)) < 0.95 * min(error(ratios ** (n / 10)) for n in range(11))


def test_pruned_weights_leave_the_other_factors_alone(layer):
    input_sizes = torch.randn(64).exp()
    layer.matrix[::3] = 0
    whole = factors_of(layer, input_sizes)[:32]
    layer.matrix[:, 32:] = 0
    pruned = factors_of(layer, input_sizes)
    assert pruned.isfinite().all()
    torch.testing.assert_close(pruned[:32] / pruned[0], whole / whole[0])
