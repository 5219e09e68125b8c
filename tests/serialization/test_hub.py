import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, load_packed
from hf_qat.cli import main
from hf_qat.errors import QATError
from tests import tiny
from tests.hub import TOKEN, Repository

THEIRS = {
    "README.md": b"---\nlicense: mit\n---\n\n# Written with care\n",
    "models/v1/model.safetensors": b"an earlier model",
    "model-notes.safetensors": b"notes",
    "other.gguf": b"another export",
}


def assert_loads_as(name, model):
    for loaded in load_packed(name), AutoModelForCausalLM.from_pretrained(name):
        torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-5, rtol=0)
    assert len(AutoTokenizer.from_pretrained(name)) >= tiny.VOCABULARY


def assert_always_packed(repository):
    for files in repository.commits.values():
        if any(name.endswith((".safetensors", "config.json")) and "/" not in name for name in files):
            assert (
                json.loads(files["config.json"])["quantization_config"]["quant_method"]
                == "compressed-tensors"
            )
            assert b"weight_packed" in files["model.safetensors"] and "adapter_config.json" not in files


def card_of(repository):
    return ModelCard(repository.files["README.md"].decode())


@pytest.fixture
def small(source):
    """A source with one block: a run of the recipe takes time for each."""
    return source(num_hidden_layers=1)


@pytest.fixture
def train(small, tmp_path):
    def run(*flags, output="out"):
        words = ["--model_name_or_path", small, "--output_dir", tmp_path / output, "--train_tokens", 256]
        main(["train", *map(str, [*words, "--push_to_hub", "--hub_model_id", "me/model", *flags])])

    return run


@pytest.fixture
def trainer(prepare, tmp_path):
    def make(kind=Trainer, model=None, processing_class=None, **changes):
        arguments = tiny.arguments(tmp_path / "trainer", hub_model_id="me/model", **changes)
        given = {"train_dataset": tiny.dataset(), "processing_class": processing_class}
        return kind(model or prepare(), arguments, callbacks=[QuantizerPlugin(64)], **given)

    return make


@pytest.mark.parametrize("route", ["push_to_hub", "save_pretrained"])
def test_a_push_touches_only_our_files(route, hub, prepare, tmp_path):
    (repository := hub.repositories.setdefault("me/model", Repository())).add(THEIRS)
    for name in "tokenizer_corpus.txt", "vocab.txt", "README.md":
        (tmp_path / name).write_text("private")
    model = prepare()
    if route == "push_to_hub":
        model.push_to_hub("me/model")
    else:
        model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model")
    assert THEIRS.items() <= repository.files.items()
    assert b"private" not in repository.files.values()
    assert_loads_as("me/model", model)


def test_a_push_returns_its_commit_and_takes_the_options_of_a_float_one(hub, prepare):
    model = prepare()
    model.add_model_tags("on-the-model")
    tiny.tokenizer().push_to_hub("me/model", private=True)  # it leaves an empty form as the card
    commit = model.push_to_hub("model", tags=["given"], commit_description="Why", max_shard_size="30kB")
    repository = hub.repositories["me/model"]
    assert commit.oid == repository.branches["main"] and "model.safetensors.index.json" in repository.files
    assert {"on-the-model", "given", "int4"} <= set(card_of(repository).data.tags)

    tiny.tokenizer().push_to_hub("me/model")
    prepare(bits=3).push_to_hub("me/model", revision="three")
    three = ModelCard(repository.at("three")["README.md"].decode())
    assert "INT3" in three.text and "given" in three.data.tags and "int4" not in three.data.tags
    assert [name for name in repository.at("three") if "safetensors" in name] == ["model.safetensors"]
    assert repository.private
    assert_loads_as("me/model", model)


def test_tags_reach_a_written_card_and_its_text_stays(hub, prepare):
    (repository := hub.repositories.setdefault("me/model", Repository())).add(THEIRS)
    prepare().push_to_hub("me/model", tags="given")
    card = card_of(repository)
    assert (card.data.tags, card.data.license, card.text.strip()) == (["given"], "mit", "# Written with care")


@pytest.mark.parametrize("order", ["tokenizer first", "model first", "saved beside it"])
def test_an_edited_tokenizer_stays(order, hub, prepare, tmp_path):
    model, edited = prepare(), tiny.tokenizer()
    edited.chat_template, edited.pad_token = "mine", "a"
    if order == "model first":
        model.push_to_hub("me/model")
    if order == "saved beside it":
        edited.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model")
    else:
        edited.push_to_hub("me/model")
    model.push_to_hub("me/model")
    loaded = AutoTokenizer.from_pretrained("me/model")
    assert (loaded.chat_template, loaded.pad_token) == ("mine", "a")


def test_what_would_be_loaded_instead_of_the_model_is_refused(hub, prepare, tmp_path):
    (repository := hub.repositories.setdefault("me/model", Repository())).add({"adapter_config.json": b"{}"})
    with pytest.raises(QATError, match=r"adapter_config\.json"):
        prepare().push_to_hub("me/model")
    with pytest.raises(QATError, match="latent weights"):
        prepare().save_pretrained(tmp_path / "checkpoint-1", push_to_hub=True, repo_id="me/other")
    assert list(repository.files) == ["adapter_config.json"] and list(hub.repositories) == ["me/model"]


def test_asking_for_private_never_uploads_to_a_public_repository(
    hub, prepare, train, trainer, tmp_path, capsys
):
    repository = hub.repositories["me/model"] = Repository()
    for push in (
        lambda: prepare().push_to_hub("me/model", private=True),
        lambda: prepare().save_pretrained(tmp_path / "a", push_to_hub=True, repo_id="me/model", private=True),
        lambda: trainer(push_to_hub=True, hub_private_repo=True),
        lambda: trainer(hub_private_repo=True).push_to_hub(),
    ):
        with pytest.raises(QATError, match="is public"):
            push()
    with pytest.raises(SystemExit):
        train("--hub_private_repo", "true")
    assert "is public" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert not repository.files


def test_a_run_that_uploads_nothing_leaves_nothing(hub, train, tmp_path):
    for flags, status in (["--hub_token", "hf_bad"], 2), (["--hub_model_id", "others/model"], 2):
        with pytest.raises(SystemExit, match=str(status)):
            train(*flags)
    assert not (tmp_path / "out").exists()
    with pytest.raises(SystemExit, match="3"):
        train("--max_kl", 1e-9)
    assert not hub.repositories
    train("--hub_private_repo", "true")
    assert hub.repositories["me/model"].private
    assert_loads_as("me/model", load_packed(tmp_path / "out"))


def test_no_file_of_a_run_holds_a_token_or_a_local_path(hub, train, small, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ada/texts").mkdir(parents=True)
    (tmp_path / "ada/texts/a.txt").write_text(" ".join(tiny.sentences(300)))
    train("--hub_token", TOKEN, "--train_file", "ada/texts/*.txt", "--save_steps", 1, "--max_steps", 1)
    on_disk = {str(file): file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()}
    assert any(name.endswith("training_args.bin") for name in on_disk)
    for name, content in (on_disk | hub.repositories["me/model"].files).items():
        paths = [] if name.endswith("training_args.bin") else ["ada/texts", str(tmp_path.parent), small]
        assert not [secret for secret in (TOKEN, *paths) if secret.encode() in content], name
    assert not [name for name in hub.repositories["me/model"].files if "/" in name or name == "run.json"]


def test_what_we_uploaded_before_goes_and_nothing_else(hub, train):
    train("--target", "gptq", "--group_size", 32)
    repository = hub.repositories["me/model"]
    assert "gptq/model.safetensors" in repository.files
    repository.add({**THEIRS, "gptq/notes.txt": b"mine"})
    train("--bits", 3, output="second")
    assert [name for name in repository.files if name.startswith("gptq/")] == ["gptq/notes.txt"]
    assert THEIRS.items() <= repository.files.items()


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint", "all_checkpoints"])
@pytest.mark.parametrize("with_lora", [False, True])
def test_a_trainer_keeps_the_root_packed_at_every_moment(
    strategy, with_lora, hub, prepare, trainer, monkeypatch
):
    monkeypatch.delenv("HF_TOKEN")
    model = prepare()
    if with_lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    saving = {"save_strategy": "steps", "save_steps": 2, "hub_strategy": strategy, "hub_always_push": True}
    running = trainer(model=model, push_to_hub=True, hub_token=TOKEN, **saving)
    running.train()
    repository = hub.repositories["me/model"]
    assert "model.safetensors" in repository.files
    places = {
        "every_save": [],
        "checkpoint": ["last-checkpoint"],
        "all_checkpoints": ["checkpoint-2", "checkpoint-4"],
    }
    assert sorted({name.partition("/")[0] for name in repository.files if "/" in name}) == places[strategy]
    running.push_to_hub()
    assert_always_packed(repository)
    assert_loads_as("me/model", model)
    folder = running.args.output_dir
    on_disk = [file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()]
    assert not [each for each in (*on_disk, *repository.files.values()) if TOKEN.encode() in each]
    assert not [name for name, content in repository.files.items() if folder.encode() in content]


@pytest.mark.parametrize("kind", [Trainer, QATTrainer])
def test_a_trainers_card_keeps_what_ours_says_of_the_grid(kind, hub, trainer):
    edited = tiny.tokenizer()
    edited.pad_token = "<end>"
    running = trainer(kind, processing_class=edited)
    Trainer(tiny.build("llama"), running.args).push_to_hub()  # an earlier run in float leaves its card
    running.train()
    running.save_metrics("train", {"loss": 1.0})
    for template in "first", "second":
        edited.chat_template = template
        running.push_to_hub(tags=["given"], language="en", blocking=False).result()
    repository = hub.repositories["me/model"]
    card = card_of(repository)
    assert "Training hyperparameters" in card.text and "| Grid | Layers |" in card.text
    assert {"given", "int4", "generated_from_trainer"} <= set(card.data.tags) and card.data.language == ["en"]
    assert "train_results.json" in repository.files and repository.files["chat_template.jinja"] == b"second"


def test_a_trainer_uploads_no_local_path_and_no_latent_root(hub, source, trainer, tmp_path):
    folder = shutil.copytree(source(), tmp_path / "source")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig())
    shutil.rmtree(folder)
    running = trainer(model=model)
    running.state.best_model_checkpoint = str(tmp_path / "trainer/checkpoint-2")
    running.save_model(tmp_path / "trainer/final")
    running.save_state()
    running.push_to_hub()
    files = hub.repositories["me/model"].files
    assert "trainer_state.json" in files and "final/model.safetensors" in files
    assert not [name for name, content in files.items() if str(tmp_path).encode() in content]

    running.args.output_dir = str(tmp_path / "checkpoint-7")
    with pytest.raises(QATError, match="latent weights"):
        running.push_to_hub()


def test_each_edit_of_the_local_card_arrives_and_none_is_undone(hub, prepare, tmp_path):
    model = prepare()
    model.save_pretrained(tmp_path)
    for text in "First edit", "Second edit":
        (tmp_path / "README.md").write_text(text)
        model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model")
    model.push_to_hub("me/model")
    assert hub.repositories["me/model"].files["README.md"] == b"Second edit"


def test_the_sources_side_file_is_uploaded_where_the_folder_keeps_the_users(hub, source, tmp_path):
    folder = shutil.copytree(source(), tmp_path / "source")
    (folder / "LICENSE").write_text("The source's")
    (tmp_path / "LICENSE").write_text("Mine")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig())
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model")
    assert hub.repositories["me/model"].files["LICENSE"] == b"The source's"


def test_a_finished_run_of_the_first_release_is_pushed_without_its_paths(hub, train, small, tmp_path):
    with pytest.raises(SystemExit, match="3"):
        train("--max_kl", 1e-9)
    config = json.loads((file := tmp_path / "out/config.json").read_text())
    manifest = config["quantization_config"]["hf_qat"]
    del manifest["settings"]["source"]
    manifest["base_model"] = manifest["settings"]["recipe"]["model_name_or_path"] = small
    file.write_text(json.dumps(config))
    train()
    assert small.encode() not in hub.repositories["me/model"].files["config.json"]
    assert_loads_as("me/model", load_packed(tmp_path / "out"))


def test_the_first_releases_exports_go_too(hub, prepare, pytestconfig):
    repository = hub.repositories["me/model"] = Repository()
    repository.add(pytestconfig.rootpath / "tests/compatibility/version-1/compressed-tensors/model")
    config = json.loads(repository.files["config.json"])
    config["quantization_config"]["hf_qat"]["settings"]["recipe"] = {"target": ["gguf", "gptq"]}
    earlier = dict.fromkeys(
        ["model.gguf", "gptq/model.safetensors", "report.html", "chat_template.jinja"], b"1"
    )
    repository.add({**earlier, **THEIRS, "config.json": json.dumps(config).encode()})
    prepare().push_to_hub("me/model")
    assert not earlier.keys() & repository.files.keys() and THEIRS.items() <= repository.files.items()


def interrupt(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize("cause", ["failed", "was interrupted"])
def test_the_printed_command_finishes_an_upload_that_broke_off(cause, hub, prepare, tmp_path, monkeypatch):
    model, folder = prepare(), tmp_path / "my $model [1]"
    folder.mkdir()
    (folder / "notes.txt").write_text("private")
    if cause == "failed":
        hub.failures = 1
    else:
        prepare(bits=3).push_to_hub("me/model", private=True, max_shard_size="30kB")
        monkeypatch.setattr(HfApi, "create_commit", interrupt)
    with pytest.raises(QATError, match=f"saved, but its upload {cause}") as raised:
        model.save_pretrained(
            folder, push_to_hub=True, repo_id="me/model", private=True, token=TOKEN, tags="given"
        )
    assert TOKEN not in str(raised.value) and bool(hub.repositories) == (cause != "failed")

    _, *words = shlex.split(str(raised.value).partition(": run ")[2])
    subprocess.run([sys.executable, "-m", "huggingface_hub.cli.hf", *words], check=True)
    repository = hub.repositories["me/model"]
    assert repository.private and "given" in card_of(repository).data.tags
    assert {*repository.files, "notes.txt"} == {file.name for file in folder.iterdir() if file.is_file()}
    assert_loads_as("me/model", model)
