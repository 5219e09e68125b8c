import json

from hf_qat.cli import main
from hf_qat.recipe import data
from hf_qat.serialization.folder import read_manifest


def train(model, folder, *flags):
    words = ["--model_name_or_path", model, "--output_dir", folder, "--max_length", 32, *flags]
    main(["train", *map(str, words)])
    return {name: scheme.grid.bits for name, scheme in read_manifest(folder).schemes.items()}


def test_minutes_become_recorded_tokens_that_repeat_the_run(source, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_seconds_per_token", lambda *_: 60 / (data._FIXED_COST + 2000))
    train(source(), tmp_path / "timed", "--max_minutes", 1)
    config = json.loads((tmp_path / "timed/config.json").read_text())
    tokens = config["quantization_config"]["hf_qat"]["settings"]["recipe"]["train_tokens"]
    assert 32 <= tokens < 2000
    train(source(), tmp_path / "counted", "--train_tokens", tokens)
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1
