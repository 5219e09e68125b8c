"""What a released version saved still opens, whole."""

import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from hf_qat import QATConfig, load_packed
from hf_qat.layers.base import QuantizedLayer, find_layers
from hf_qat.serialization.folder import read_manifest
from hf_qat.serialization.manifest import FORMAT_VERSION
from hf_qat.targets.table import export
from tests import tiny
from tests.compatibility import saved

VERSION_1 = saved.FOLDER / "version-1"
FOLDERS = pytest.mark.parametrize(
    "folder",
    sorted(folder for case in saved.CASES for folder in saved.FOLDER.glob(f"version-*/{case}")),
    ids=lambda folder: f"{folder.parent.name}-{folder.name}",
)


def assert_gives(model, folder, name):
    # On another CPU, an activation may round the other way.
    tolerance = 0.02 if folder.name in ("int-quantized", "dynamic") else 1e-4
    if folder.parts[-2:] == ("version-2", "dynamic") and not find_layers(model, QuantizedLayer):
        tolerance = 0.05  # compressed-tensors has 127.5 steps to a token's peak, where vLLM and we have 127
    expected = load_file(folder / "logits.safetensors")[name]
    torch.testing.assert_close(tiny.logits(model, tiny.tokens(1, 8)), expected, atol=tolerance, rtol=0)


@FOLDERS
@pytest.mark.parametrize("name", ["model", "checkpoint-1"])
@pytest.mark.parametrize(
    "load", [partial(load_packed, dtype=torch.float32), AutoModelForCausalLM.from_pretrained]
)
def test_models_and_checkpoints_give_their_logits(folder, name, load):
    assert_gives(load(folder / name), folder, name)


@FOLDERS
def test_checkpoints_resume_to_the_same_model(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resumed = saved.train(folder.name, str(folder / "checkpoint-1"))
    expected = load_packed(folder / "model")

    def distance(model):
        ours, theirs = (dict(each.named_parameters()) | tiny.weights(each) for each in (model, expected))
        return sum((ours[name] - values).square().sum() for name, values in theirs.items())

    assert distance(resumed) < 0.05 * distance(load_packed(folder / "checkpoint-1"))


def assert_ends_as_it_did(folder, log_history, result):
    """Every loss after the checkpoint's next step depends on the optimizer's and the scheduler's state."""
    assert saved.losses(log_history) == pytest.approx(json.loads((folder / "losses.json").read_text()), 1e-4)
    ours, theirs = (
        tiny.logits(load_packed(each, dtype=torch.float32)) for each in (result, folder / "model")
    )
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=0)  # an fp16 scale may round the other way


def test_a_peft_adapter_opens_with_its_calibrated_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = VERSION_1 / "peft"
    assert_gives(
        peft.PeftModel.from_pretrained(saved.peft_base(), folder / "checkpoint-1"), folder, "checkpoint-1"
    )
    assert_gives(AutoModelForCausalLM.from_pretrained(folder / "model"), folder, "model")


def test_a_peft_checkpoint_resumes_to_the_same_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = saved.train_peft(str(VERSION_1 / "peft/checkpoint-1"))
    trainer.save_model("model")
    assert_ends_as_it_did(VERSION_1 / "peft", trainer.state.log_history, "model")


def test_fsdp_and_pipeline_checkpoints_resume_to_the_same_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved.train_sharded(saved.SHARDED_CASES, VERSION_1)
    for case in saved.SHARDED_CASES:
        assert not (tmp_path / case / "checkpoint-2").exists(), "The run started over."
        record = json.loads((tmp_path / case / "run.json").read_text())
        assert_ends_as_it_did(VERSION_1 / case, record["log_history"], case)


def test_each_version_has_fixtures():
    versions = {read_manifest(folder).version for folder in saved.FOLDER.glob("version-*/*/model")}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", ["model", "checkpoint-1"])
@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w2.weight_packed"),
        ("gemma3", "language_model.model.layers.0.mlp.up_proj.weight_packed"),
    ],
)
def test_names_in_memory_become_the_usual_ones_on_saving_again(case, key, name, tmp_path):
    folder = VERSION_1 / case
    config = AutoConfig.from_pretrained(folder / name)
    config.quantization_config = QATConfig(**saved.CASES[case][1])
    AutoModelForCausalLM.from_pretrained(folder / name, config=config).save_pretrained(tmp_path)
    assert key in load_file(tmp_path / "model.safetensors")
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path), folder, name)


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_with_a_tower_is_exported(version, tmp_path):
    folder = saved.FOLDER / f"version-{version}" / "gemma3"
    export(folder / "model", "float", tmp_path / "plain")
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), folder, "model")
