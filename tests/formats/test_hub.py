import shlex
import subprocess
import sys

import pytest
from huggingface_hub import HfApi, constants

from hf_qat.errors import QATError
from hf_qat.formats.hub import HubRepository
from tests.hub import stand_in_hub

_EVERY_WAY_TO_PUSH = """
import sys, pytest, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from hf_qat import QATConfig, QuantizerPlugin, load_packed
from hf_qat.cli import main
from tests import tiny

source, folder = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, quantization_config=QATConfig())
arguments = tiny.arguments(folder + "/trainer", hub_model_id="me/trainer")
trainer = Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(64)])
trainer.train()
trainer.push_to_hub()
model.push_to_hub("me/model")
model.save_pretrained(folder + "/saved", push_to_hub=True, repo_id="me/saved")
for name in ("me/trainer", "me/model", "me/saved"):
    for loaded in (load_packed(name), AutoModelForCausalLM.from_pretrained(name)):
        torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-5, rtol=0)
    assert len(AutoTokenizer.from_pretrained(name)) == tiny.VOCABULARY

flags = ["train", "--model_name_or_path", source, "--train_tokens", "256", "--push_to_hub"]
main([*flags, "--output_dir", folder + "/recipe", "--hub_model_id", "me/recipe", "--hub_token", "hf_good"])
tiny.assert_same(tiny.logits(load_packed("me/recipe")), tiny.logits(load_packed(folder + "/recipe")))
with pytest.raises(SystemExit):
    main([*flags, "--output_dir", folder + "/refused", "--hub_model_id=me/refused", "--hub_token=hf_bad"])
"""


def test_pushed_models_load_by_their_hub_id(source, tmp_path, pytestconfig):
    with stand_in_hub(tmp_path / "home") as (repositories, environment):
        command = [sys.executable, "-c", _EVERY_WAY_TO_PUSH, source(), str(tmp_path)]
        subprocess.run(command, check=True, env=environment, cwd=pytestconfig.rootpath)
    assert not (tmp_path / "refused").exists()
    files = repositories["me/recipe"]
    assert {"README.md", "config.json", "model.safetensors", "tokenizer.json"} <= files.keys()
    assert not [name for name, content in files.items() if b"hf_good" in content]
    assert source().encode() not in files["README.md"]
    assert not [name for name in files if name.endswith((".bin", ".pt", ".txt", "run.json")) or "/" in name]


def interrupt(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("name", "cause"), [("me/flaky", "failed"), ("me/model", "was interrupted")])
def test_the_printed_command_finishes_an_upload_that_broke_off(name, cause, tmp_path, monkeypatch):
    folder = tmp_path / "my $model [1]"
    public = ["config.json", "model.safetensors", "export [a]/weights.gguf", "tokenizer.json"]
    for file in (*public, "run.json", "checkpoint-4/optimizer.pt", "checkpoint-4/chat_template.jinja"):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text("{}")
    with stand_in_hub(tmp_path / "home") as (repositories, environment):
        settings = {
            "ENDPOINT": environment["HF_ENDPOINT"],
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        if cause != "failed":
            monkeypatch.setattr(HfApi, "upload_folder", interrupt)
        repository = HubRepository(name, "hf_good")
        repositories[name]["model-00001-of-00002.safetensors"] = b"stale"
        with pytest.raises(QATError, match=f"saved, but its upload {cause}") as raised:
            repository.upload(folder, ["config.json", "model.safetensors", "export [a]"])
        assert "hf_good" not in str(raised.value) and "config.json" not in repositories[name]

        _, *words = shlex.split(str(raised.value).partition(": run ")[2])
        subprocess.run([sys.executable, "-m", "huggingface_hub.cli.hf", *words], check=True, env=environment)
    assert sorted(repositories[name]) == sorted(public)
