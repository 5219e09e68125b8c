"""FSDP2 on one process. These fail when FSDP changes how it finds a layer's parameters."""

import copy

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_qat.integrations.fsdp import GatheredModel, make_shardable
from tests import tiny


@pytest.fixture
def shard():
    def sharded_copy(model):
        make_shardable(model := copy.deepcopy(model))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield sharded_copy
    distributed.destroy_process_group()


@pytest.mark.parametrize("grid", ["int", *tiny.SOME_GRIDS])
def test_fsdp_finds_the_latent_weight_and_other_readers_the_quantized_one(grid, load_wide, shard):
    plain = tiny.disturb(load_wide(grid=grid))
    sharded = shard(plain)
    layer, expected = (model.model.layers[0].mlp.up_proj for model in (sharded, plain))
    tiny.assert_same(layer.weight, expected.quantized().dequantize())
    for model in (plain, sharded):
        model(input_ids=tiny.tokens(), labels=tiny.tokens()).loss.backward()
    for ours, theirs in zip((layer.latent, *layer.gains), (expected.latent, *expected.gains), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
    tiny.assert_same(tiny.logits(GatheredModel(sharded).model), tiny.logits(plain))
