"""Sharded checkpoints that cannot be resumed are refused on every rank."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
from transformers import TrainerState

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.layers.base import find_blocks
from hf_qat.layers.offloading import offload_to
from hf_qat.layers.resuming import ID_LEAF
from hf_qat.training.objective import Objective
from hf_qat.training.parallel.checkpoint import LAYOUT_NAME, ShardedCheckpoints
from hf_qat.training.parallel.sharded import Sharded
from tests import processes, tiny


def checkpoints(version=1, grid_id=4, **changes):
    model = tiny.build("llama", **changes)
    model.lm_head.register_buffer(ID_LEAF, torch.tensor(grid_id))
    for block in find_blocks(model).values():
        offload_to(block, deepcopy(block).state_dict)
    placement = Sharded(Objective(model, None))
    optimizer = torch.optim.AdamW(placement.parameters.values())
    return ShardedCheckpoints(placement, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer), version)


def load_damaged_copies(folder):
    torch.distributed.init_process_group("gloo")
    ours, saved, lost = checkpoints(), folder / "saved", ["part-0.safetensors", "optimizer-1.pt", LAYOUT_NAME]
    ours.save(saved, TrainerState(global_step=7))
    if ranks.is_first():
        for name in lost:
            shutil.copytree(saved, folder / name, ignore=shutil.ignore_patterns(name))
        layout = shutil.copytree(saved, folder / "wider") / LAYOUT_NAME
        layout.write_text(json.dumps({**json.loads(layout.read_text()), "processes": 4}))
    ranks.wait()

    assert ours.load(saved).global_step == 7
    signed = checkpoints(3, grid_id=-4)
    signed.save(folder / "signed", signed.load(saved))
    ranks.wait()
    for other, cause in (ours, "another model or layout"), (checkpoints(3, grid_id=5), "another grid"):
        with pytest.raises(QATError, match=cause):
            other.load(folder / "signed")
    for name in lost:
        with pytest.raises(QATError, match=f"lacks {name}"):
            ours.load(folder / name)
    with pytest.raises(QATError, match="another model or layout"):
        ours.load(folder / "wider")
    for changes in {"num_hidden_layers": 1}, {"intermediate_size": 96}, {"grid_id": 4.0}:
        with pytest.raises(QATError, match="another model or layout"):
            checkpoints(**changes).load(saved)


def test_a_lost_file_or_another_layout_or_model_is_refused(tmp_path):
    processes.run(2, load_damaged_copies, tmp_path)
