"""The recipe on a model that also sees, with text alone."""

import json

import pytest
import torch
from safetensors.torch import load_file

from hf_qat.cli import main
from tests import processes


def train(*words):
    main(["train", "--max_length=16", "--train_tokens=128", "--per_device_train_batch_size=2", *words])


@pytest.mark.parametrize(
    ("architecture", "mode", "world"),
    [("qwen3_5_vision", "lora", 1), ("llava", "scales", 1), ("gemma3_vision", "full", 2)],
)
@pytest.mark.slow("full")
def test_the_tower_comes_out_as_it_went_in(architecture, mode, world, source, tmp_path):
    words = [f"--model_name_or_path={source(architecture)}", f"--output_dir={tmp_path}", "--use_cpu"]
    processes.run(world, train, *words, f"--train_mode={mode}", "--weight_decay=0.1")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (source(architecture), tmp_path))
    tower = [name for name in before if "vis" in name or "projector" in name]
    assert tower and all(torch.equal(before[name], after[name]) for name in tower)
    assert len(json.loads((tmp_path / "run.json").read_text())["results"]) == 4
