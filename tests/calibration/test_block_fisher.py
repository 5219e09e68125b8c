import pytest
import torch

from hf_qat import QATConfig
from hf_qat.calibration.block_fisher import BlockFishers
from hf_qat.calibration.hooks import input_groups
from hf_qat.layers.base import find_blocks, find_layers
from hf_qat.layers.states import float_weights, standing_in
from hf_qat.layers.trainable import TrainableLayer
from tests import tiny
from tests.targets import models


def correlation(first, second):
    """Of the entries off the diagonal, which are those that errors feed back by."""
    parts = [(each - each.diagonal().diag()).flatten() for each in (first, second)]
    return float(torch.cosine_similarity(*parts, dim=0))


@pytest.mark.parametrize("architecture", ["llama", "phi3", "gpt2", "gemma2"])
def test_an_mlps_matrices_are_the_mean_over_all_noise(tmp_path, architecture):
    models.build(architecture, num_hidden_layers=1).save_pretrained(tmp_path)
    model = tiny.auto_class("llama").from_pretrained(tmp_path, quantization_config=QATConfig()).eval()
    (block,), ids, outputs = find_blocks(model).values(), tiny.tokens(16, 32), {}
    layers = find_layers(block, TrainableLayer).values()
    metric = torch.randn(64, 64, generator=(generator := torch.Generator().manual_seed(0)))
    for module in block, *layers:
        module.register_forward_hook(lambda module, args, output: outputs.update({module: output}))

    def run():
        model.base_model(ids)
        return outputs[block]

    with standing_in(float_weights(layers)):
        groups = input_groups(run, layers)
        with torch.no_grad():
            fishers = BlockFishers(groups, metric, generator)
            fishers.add(run, lambda states: torch.ones(len(states)))
            found = fishers.matrices()
        result, mlp = run(), [*groups[-2], *groups[-1]]
        sizes, samples = result.detach().square().mean(-1, keepdim=True).sqrt(), []
        for _ in range(64):
            noise = torch.randn(result.shape, generator=generator) @ metric.T / sizes
            gradients = torch.autograd.grad(result, [outputs[each] for each in mlp], noise, retain_graph=True)
            samples.append([each.flatten(0, 1).T @ each.flatten(0, 1) for each in gradients])
    for layer, sampled in zip(mlp, zip(*samples, strict=True), strict=True):
        mean = torch.stack(sampled).mean(0)
        assert float(found[layer].trace() / mean.trace()) == pytest.approx(1, abs=0.15)
        if layer not in groups[-1] or architecture != "gemma2":  # there a norm follows the last layer
            assert 1 - correlation(found[layer], mean) < 0.5 * (1 - correlation(sampled[0], mean))
