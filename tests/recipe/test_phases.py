import json
import re
import runpy
import shutil
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_qat.cli import main
from hf_qat.serialization.folder import read_manifest
from tests import tiny


@pytest.fixture
def recipe(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.txt").write_text("\n\n".join(tiny.sentences(300)))
    (tmp_path / "test.txt").write_text("\n\n".join(tiny.sentences(30, seed=1)))

    def run(name, model, *flags):
        words = [
            "--model_name_or_path",
            model,
            "--output_dir",
            name,
            "--max_length",
            32,
            "--train_tokens",
            1024,
        ]
        monkeypatch.setattr(
            sys, "argv", ["", *map(str, [*words, "--train_file=train.txt", "--eval_file=test.txt", *flags])]
        )
        runpy.run_path(str(pytestconfig.rootpath / f"recipes/{name}.py"), run_name="__main__")
        return json.loads((tmp_path / name / "run.json").read_text())

    return run


@pytest.fixture
def like_cerebras(source, tmp_path):
    """fp32 weights in a .bin file, and a config that names neither its architecture nor its dtype."""
    folder = tmp_path / "cerebras"
    shutil.copytree(source("gpt2"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.build("gpt2").state_dict(), folder / "pytorch_model.bin")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in ("architectures", "dtype")})
    )
    return folder


def test_the_phases_chain_with_the_baseline_as_teacher(recipe, like_cerebras, capsys):
    baseline = recipe("baseline", like_cerebras, "--learning_rate", 3e-3, "--num_train_epochs", 10)
    tuned = baseline["results"][-1]["scores"]["perplexity"]
    assert baseline["kept"] == "trained" and tuned < 0.5 * baseline["results"][0]["scores"]["perplexity"]
    assert read_manifest("baseline") is None and AutoTokenizer.from_pretrained("baseline")("a")["input_ids"]

    for name, model, bits in ("int8", "baseline", 8), ("int4", "int8", 4):
        record = recipe(name, model, "--max_perplexity", 1.2 * tuned, "--report_to", "tensorboard")
        assert record["results"][0]["scores"]["perplexity"] == pytest.approx(tuned, rel=1e-4)
        manifest = read_manifest(name)
        assert manifest.base_model == "baseline"
        assert {each.grid.bits for each in manifest.schemes.values()} == {bits}
        assert f"recipes/{name}.py" in ModelCard.load(f"{name}/README.md").text
        assert record["samples"] and record["layer_errors"] and "qat/snr_db" in record["log_history"][0]
    capsys.readouterr()
    main(["compare", "baseline", "int8", "int4"])
    shown = re.search(r"baseline \|.*?\| +([\d.]+) ±", capsys.readouterr().out)[1]
    assert float(shown) == pytest.approx(tuned, abs=0.01)


@pytest.mark.parametrize("mode", ["full", "scales"])
def test_a_bin_file_without_an_architecture_is_quantized(mode, recipe, like_cerebras):
    recipe("int4", like_cerebras, "--embedding_bits", 4, "--train_mode", mode)
    assert tiny.kl(tiny.build("gpt2"), AutoModelForCausalLM.from_pretrained("int4")) < 0.1


def test_a_missed_gate_keeps_the_model_and_fails(recipe, source, tmp_path, capsys):
    with pytest.raises(SystemExit) as ending:
        recipe("int4", source(), "--max_kl", 1e-9, "--max_perplexity", 1e6)
    assert ending.value.code == 3 and "max_kl missed" in capsys.readouterr().err.splitlines()[-1]
    assert "max_kl missed" in (tmp_path / "int4/report.html").read_text()
    written = (tmp_path / "int4/model.safetensors").stat().st_mtime_ns
    recipe("int4", source(), "--max_kl", 1)
    assert (tmp_path / "int4/model.safetensors").stat().st_mtime_ns == written
    assert "max_kl missed" not in (tmp_path / "int4/report.html").read_text()
    assert json.loads((tmp_path / "int4/run.json").read_text())["gates"][0]["passed"]


def test_the_baseline_keeps_the_sources_dtype_and_refuses_a_grid(recipe, source, capsys):
    with pytest.raises(SystemExit):
        recipe("baseline", source(), "--bits", 8)
    assert "no effect on the float baseline" in capsys.readouterr().err
    recipe("baseline", source("llama", torch.bfloat16))
    assert AutoModelForCausalLM.from_pretrained("baseline").dtype == torch.bfloat16


def test_the_baseline_keeps_all_that_its_source_has(recipe, source, tmp_path):
    folder = shutil.copytree(source(), tmp_path / "model")
    weights = {**load_file(folder / "model.safetensors"), "mtp.fc.weight": torch.randn(4, 4)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "LICENSE").write_text("Terms")
    recipe("baseline", folder)
    saved = load_file("baseline/model.safetensors")
    assert saved.keys() == weights.keys() and torch.equal(saved["mtp.fc.weight"], weights["mtp.fc.weight"])
    assert (tmp_path / "baseline/LICENSE").read_text() == "Terms"


def test_targets_steer_the_grid_and_are_exported(recipe, source, tmp_path, capsys):
    with pytest.raises(SystemExit):
        recipe("int4", source(), "--target", "gguf", "--symmetric", "false")
    assert "symmetric" in capsys.readouterr().err and not (tmp_path / "int4").exists()
    record = recipe("int4", source(), "--target", "gguf", "gptq")
    schemes = read_manifest("int4").schemes
    assert {each.grid.group_size for each in schemes.values()} == {32} and schemes["lm_head"].grid.bits == 8
    assert record["exports"] == ["model.gguf", "gptq"] and set(record["exports"]) < set(record["files"])
    assert "model.gguf" in (tmp_path / "int4/README.md").read_text()
