import json

import pytest

from hf_qat.cli import main
from hf_qat.recipe import Job, budget, parse_settings
from hf_qat.serialization.folder import read_manifest


def train(model, folder, *flags):
    words = ["--model_name_or_path", model, "--output_dir", folder, "--max_length", 32, *flags]
    main(["train", *map(str, words)])
    return {name: scheme.grid.bits for name, scheme in read_manifest(folder).schemes.items()}


def test_minutes_become_recorded_tokens_that_repeat_the_run(source, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_seconds_per_token", lambda *_: 60 / (budget._FIXED_COST + 2000))
    train(source(), tmp_path / "timed", "--max_minutes", 1)
    config = json.loads((tmp_path / "timed/config.json").read_text())
    tokens = config["quantization_config"]["hf_qat"]["settings"]["recipe"]["train_tokens"]
    assert 32 <= tokens < 2000
    train(source(), tmp_path / "counted", "--train_tokens", tokens)
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1


def test_minutes_leave_time_for_reconstruction(source, tmp_path, monkeypatch):
    def tokens(bits):
        places = f"--model_name_or_path={source()}", f"--output_dir={tmp_path}"
        flags = [*places, "--max_length=32", "--use_cpu", "--max_minutes=1", f"--bits={bits}"]
        return Job(parse_settings(flags)).context.corpus.budget

    monkeypatch.setattr(budget, "_seconds_per_token", lambda *_: 60 / (budget._FIXED_COST + 20_000))
    assert tokens(2) < tokens(3) < tokens(4) == tokens(8)


def test_a_cpus_default_budget_only_calibrates_and_its_record_repeats_it(source, tmp_path, monkeypatch):
    def run(name, *flags):
        places = f"--model_name_or_path={source()}", f"--output_dir={tmp_path / name}"
        main(["train", *places, "--max_length=32", "--use_cpu", *flags])
        return json.loads((tmp_path / name / "run.json").read_text())

    monkeypatch.setattr(budget, "_CPU_TOKENS", 128)
    default = run("default")
    assert "trained" not in str(default["results"]) and default["settings"]["num_train_epochs"] == 0
    repeating = [f"--{name}={default['settings'][name]}" for name in ("train_tokens", "train_mode")]
    assert run("repeated", *repeating, "--num_train_epochs=0")["weights"] == default["weights"]
    assert "trained" in str(run("trained", "--num_train_epochs=1")["results"])


@pytest.mark.parametrize(
    "flag",
    [
        "--bits=3",
        "--embedding_bits=4",
        "--grid=nvfp4",
        "--activations=int8",
        "--train_tokens=999",
        "--max_steps=9",
    ],
)
def test_training_is_kept_where_it_gains_or_is_asked_for(flag, source, capsys):
    main(["plan", f"--model_name_or_path={source()}", "--max_length=32", "--use_cpu", flag])
    assert "--num_train_epochs 0" not in capsys.readouterr().out


def test_a_run_that_began_with_training_is_resumed_with_it(source, tmp_path):
    words = [f"--model_name_or_path={source()}", f"--output_dir={tmp_path}", "--max_length=32", "--use_cpu"]
    assert not Job(parse_settings(words)).context.setup.trains
    with Job(parse_settings([*words, "--logging_steps=5"])) as job:
        assert job.context.setup.trains
    assert Job(parse_settings(words)).context.setup.trains
