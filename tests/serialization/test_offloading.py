import sys
from pathlib import Path

import pytest
import torch

from hf_qat.layers.base import find_blocks
from hf_qat.serialization.offloading import HostBlocks, OffloadFolder


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_an_offloaded_model_maps_one_block_at_a_time(prepare, tmp_path):
    model, files, mapped = prepare("gpt2", train_mode="scales"), OffloadFolder(tmp_path / "blocks"), []
    for name, block in find_blocks(model).items():
        files.write(name, block)
        files.offload(name, block)
    last, quantize = block.mlp.c_proj, block.mlp.c_proj.quantized

    def watched():
        lines = Path("/proc/self/maps").read_text().splitlines()
        mapped.append({line.split()[-1] for line in lines if str(tmp_path / "blocks") in line})
        return quantize()

    last.quantized = watched
    model.save_pretrained(tmp_path / "out")
    assert mapped == [{str(tmp_path / "blocks" / f"{name}.safetensors")}]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_blocks_own_parameters_are_there_for_its_hooks_before_it_first_runs(on_disk, tmp_path):
    written, skipped = (torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2))
    written.gate, skipped.gate = (torch.nn.Parameter(torch.full((2,), value)) for value in (3.0, 0.0))
    store = OffloadFolder(tmp_path) if on_disk else HostBlocks()
    store.write("block", written)
    store.offload("block", skipped)
    assert skipped.gate.tolist() == [3, 3]
