import json
import os
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import psutil
import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_qat import load_packed
from hf_qat.cli import main
from hf_qat.recipe import Job, parse_settings
from hf_qat.recipe.selection import Selection
from tests import tiny


@pytest.fixture
def train(source, tmp_path):
    def run(*flags, model=None, output="out"):
        words = ["--model_name_or_path", model or source(), "--output_dir", tmp_path / output, *flags]
        main(["train", "--train_tokens", "1024", "--max_length", "32", *map(str, words)])
        record = json.loads((tmp_path / output / "run.json").read_text())
        return record["kept"], {result["stage"]: result["scores"] for result in record["results"]}

    return run


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(tiny.sentences(300)))
    return tmp_path / "text.txt"


def test_the_script_and_the_command_write_the_same_model(train, source, tmp_path, pytestconfig, capsys):
    kept, scores = train()
    assert list(scores) == ["float", "round-to-nearest", "calibrated", "trained"]
    assert scores[kept]["kl"] < 0.8 * scores["round-to-nearest"]["kl"]
    assert f"{scores['trained']['kl']:.4f}" in capsys.readouterr().out
    assert ModelCard.load(tmp_path / "out/README.md").data.pipeline_tag == "text-generation"
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_dir()]

    settings = {
        "model_name_or_path": source(),
        "train_tokens": 1024,
        "max_length": 32,
        "output_dir": "unused",
    }
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes=1",
        "--num_cpu_threads_per_process=1",
    ]
    script = ["recipes/int4.py", "--config", tmp_path / "run.yaml", "--output_dir", tmp_path / "script"]
    subprocess.run([*launch, *script], check=True, cwd=pytestconfig.rootpath)
    assert (tmp_path / "script/model.safetensors").read_bytes() == (
        tmp_path / "out/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize(
    ("grid", "mode"), [("iq4_nl", "full"), ("q4_k", "lora"), ("nvfp4", "scales")], ids=lambda each: each
)
@pytest.mark.slow("iq4_nl", "q4_k")
def test_a_named_grid_is_planned_trained_and_recorded(grid, mode, train, source, tmp_path, capsys):
    model = source(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    flags = ["--grid", grid, "--train_mode", mode, "--train_tokens=256"]
    main(["plan", "--model_name_or_path", model, *flags])
    planned = float(re.search(r"Saved weights: ([\d.]+) MB", capsys.readouterr().out)[1])
    _, scores = train(*flags, model=model)
    assert scores["calibrated"]["kl"] < scores["round-to-nearest"]["kl"] and "trained" in scores
    assert load_packed(tmp_path / "out").model.layers[0].mlp.up_proj.scheme.grid.name == grid
    assert (tmp_path / "out/model.safetensors").stat().st_size / 1e6 == pytest.approx(planned, abs=0.06)
    assert f"--grid {grid}" in (tmp_path / "out/README.md").read_text()


def test_the_optimizer_is_freed_before_the_trained_model_is_scored(source, tmp_path, monkeypatch):
    """A script still holds its trainer by then."""
    optimizers, alive, add_candidate = [], [], Selection.add

    class Watch(TrainerCallback):
        def on_train_begin(self, *args, optimizer, **context):
            optimizers.append(weakref.ref(optimizer.optimizer))

    def watched(*arguments):
        alive.extend(each() is not None for each in optimizers)
        add_candidate(*arguments)

    monkeypatch.setattr(Selection, "add", watched)
    flags = ["--model_name_or_path", source(), f"--output_dir={tmp_path}", "--train_tokens=64"]
    with Job(parse_settings([*flags, "--max_length=32"])) as job:
        data = job.prepare_data()
        job.train(job.load_model(), *data, callbacks=[Watch()])
    assert alive == [False]


def test_the_table_eval_and_inspect_agree(train, source, text, tmp_path, capsys):
    kept, scores = train("--eval_file", text, "--embedding_bits", 4, model=source("gpt2"))
    capsys.readouterr()
    against = [
        str(tmp_path / "out"),
        "--reference",
        source("gpt2"),
        "--text",
        str(text),
        "--max_length",
        "32",
    ]
    main(["eval", *against, "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert figures["kl"] == pytest.approx(scores[kept]["kl"])
    assert figures["weight_bytes"] == (tmp_path / "out/model.safetensors").stat().st_size
    main(["inspect", *against])
    shown = capsys.readouterr().out
    assert (
        "INT4, groups of 64" in shown and "train_tokens = 1024" in shown and f"{figures['kl']:.4f}" in shown
    )


def test_the_eval_file_does_not_steer_the_run(train, text, tmp_path):
    train("--eval_file", text, output="with")
    train(output="without")
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1


def test_finetuning_learns_the_data_and_distilling_does_not(train, text, caplog):
    _, distilled = train("--train_file", text, output="distilled")
    assert "Distilling on 1,024 tokens of your data" in caplog.text
    flags = ["--objective", "finetune", "--num_train_epochs", 20, "--learning_rate", 3e-3]
    kept, tuned = train("--train_file", text, *flags)
    assert kept == "trained"
    assert tuned["trained"]["perplexity"] < 0.3 * tuned["float"]["perplexity"]
    assert distilled["trained"]["kl"] < distilled["round-to-nearest"]["kl"] < tuned["trained"]["kl"]


@pytest.mark.parametrize("rate", [0.5, 1e30])
def test_a_ruinous_learning_rate_leaves_the_calibrated_model(rate, train, tmp_path):
    kept, _ = train("--learning_rate", rate, "--max_steps", 4)
    assert kept == "calibrated"
    original = tiny.build("llama")
    assert tiny.kl(original, AutoModelForCausalLM.from_pretrained(tmp_path / "out")) < 0.2


def test_our_output_is_an_input_and_its_ancestor_is_the_teacher(train, tmp_path):
    _, first = train("--bits", 8, output="int8")
    _, second = train("--bits", 4, model=tmp_path / "int8")
    assert second["float"] == first["float"]
    assert load_packed(tmp_path / "out").model.layers[0].mlp.up_proj.scheme.grid.bits == 4


def test_a_run_resumes_from_its_checkpoint(train, tmp_path):
    flags = ["--max_steps", 4, "--save_steps", 2, "--eval_steps", 2]
    unbroken = train(*flags)
    assert train(*flags, "--resume_from_checkpoint", tmp_path / "out/checkpoint-2") == unbroken
    with pytest.raises(SystemExit):
        train(
            *flags,
            "--resume_from_checkpoint",
            tmp_path / "out/checkpoint-2",
            "--group_size",
            32,
            output="other",
        )
    assert not (tmp_path / "other").exists()


def test_damaged_weights_get_one_line(train, source, tmp_path, capsys):
    shutil.copytree(source(), tmp_path / "cut")
    (tmp_path / "cut/model.safetensors").write_bytes(Path(source(), "model.safetensors").read_bytes()[:5000])
    with pytest.raises(SystemExit):
        train(model=tmp_path / "cut")
    assert "cannot be read" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.skipif(psutil.cpu_count(logical=False) == 1, reason="needs two cores")
@pytest.mark.slow
def test_the_launchers_default_of_one_thread_is_lifted(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\nfrom hf_qat.integrations.launcher import undo_launchers_thread_limit\n"
        "undo_launchers_thread_limit()\nassert torch.get_num_threads() > 1\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", tmp_path / "script.py"]
    subprocess.run(launch, check=True, env=environment)


def test_another_runs_result_is_replaced_only_on_request(train, tmp_path, capsys):
    train()
    with pytest.raises(SystemExit):
        train("--bits", 8)
    assert "--overwrite_output_dir" in capsys.readouterr().err
    train("--bits", 8, "--overwrite_output_dir")
    assert load_packed(tmp_path / "out").model.layers[0].mlp.up_proj.scheme.grid.bits == 8


def test_yaml_values_mean_what_the_flags_mean(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model_name_or_path: m\noutput_dir: o\nlearning_rate: 1e-5\nsymmetric: no\ngroup_size: -1\nbits: 3\n"
        "modules_to_not_convert: [a, b]\noverrides:\n  mlp: {bits: 8}\n"
    )
    settings = parse_settings(["--config", str(tmp_path / "a.yaml"), "--bits", "2"])
    assert settings.training == {"output_dir": "o", "learning_rate": 1e-5}
    grid = settings.quantization
    assert (grid.bits, grid.symmetric, grid.group_size) == (2, False, -1)
    assert (grid.modules_to_not_convert, grid.overrides) == (["a", "b"], {"mlp": {"bits": 8}})


@pytest.mark.parametrize(
    "config", sorted(Path(__file__).parents[2].glob("recipes/configs/*.yaml")), ids=lambda p: p.name
)
def test_the_shipped_configs_are_complete(config):
    assert parse_settings(["--config", str(config)]).training["output_dir"].startswith("outputs/")
