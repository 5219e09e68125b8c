"""What a released version saved still opens, whole."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_qat import load_packed
from hf_qat.formats.manifest import FORMAT_VERSION
from tests import tiny
from tests.compatibility import saved

FOLDERS = pytest.mark.parametrize(
    "folder",
    [saved.FOLDER / f"version-{n}" / case for n in range(1, FORMAT_VERSION + 1) for case in saved.CASES],
    ids=lambda folder: f"{folder.parent.name}-{folder.name}",
)


def assert_gives(model, folder, name):
    # On another CPU, an activation may round the other way.
    tolerance = 0.02 if folder.name == "int-quantized" else 1e-4
    expected = load_file(folder / "logits.safetensors")[name]
    torch.testing.assert_close(tiny.logits(model, tiny.tokens(1, 8)), expected, atol=tolerance, rtol=0)


@FOLDERS
@pytest.mark.parametrize("name", ["model", "checkpoint-1"])
@pytest.mark.parametrize("load", [load_packed, AutoModelForCausalLM.from_pretrained])
def test_models_and_checkpoints_give_their_logits(folder, name, load):
    assert_gives(load(folder / name), folder, name)


@FOLDERS
def test_checkpoints_resume_to_the_same_model(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resumed = saved.train(folder.name, str(folder / "checkpoint-1"))
    expected = load_packed(folder / "model")
    assert tiny.kl(expected, resumed) < 0.05 * tiny.kl(expected, load_packed(folder / "checkpoint-1"))
