"""A damaged model raises an error that names its file. It never runs."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_qat import load_packed
from hf_qat.errors import QATError

LOADERS = [load_packed, AutoModelForCausalLM.from_pretrained]


def damage(tensors, kind, draw):
    key = draw.choice(sorted(tensors))
    if kind == "missing":
        del tensors[key]
    elif kind == "extra":
        tensors[f"{key}_too"] = tensors[key].clone()
    elif kind == "shape":
        tensors[key] = torch.stack([tensors[key]] * 2)
    else:
        key = draw.choice(sorted(key for key in tensors if "scale" in key))
        tensors[key].view(-1)[draw.randrange(tensors[key].numel())] = draw.choice([torch.nan, torch.inf])


@pytest.mark.parametrize("name", ["out", "checkpoint-1"])
@pytest.mark.parametrize("kind", ["missing", "extra", "shape", "scale", "cut"])
def test_damage_is_refused_by_the_name_of_the_file(name, kind, prepare, tmp_path):
    prepare("gpt2", embedding_bits=4, symmetric=False).save_pretrained(tmp_path / name)
    file, draw = tmp_path / name / "model.safetensors", random.Random(kind)
    content, whole = file.read_bytes(), {key: tensor.clone() for key, tensor in load_file(file).items()}
    for attempt in range(8):
        if kind == "cut":
            file.write_bytes(content[: draw.randrange(len(content))])
        else:
            tensors = {key: tensor.clone() for key, tensor in whole.items()}
            damage(tensors, kind, draw)
            save_file(tensors, file, {"format": "pt"})
        with pytest.raises(QATError, match=r"model\.safetensors"):
            LOADERS[attempt % 2](tmp_path / name)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "upgrade"), ({"schemes": 1}, "damaged")]
)
@pytest.mark.parametrize("load", LOADERS)
def test_a_newer_or_damaged_manifest_is_refused(change, message, load, prepare, tmp_path):
    prepare("gpt2").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["hf_qat"].update(change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(QATError, match=f"config.json.*{message}"):
        load(tmp_path)
