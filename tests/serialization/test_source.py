import json
import pickle
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, snapshot_download
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from hf_qat import QATConfig, QATTrainer, calibrate, load_packed
from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.reporting.table import FLOAT, SHIPPED
from tests import tiny
from tests.hub import TOKEN, Repository

OWN_CODE = """
import transformers

from .factor import FACTOR

VOCAB_FILES_NAMES = {"vocab_file": "own_words.txt"}


class LlamaForCausalLM(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda module, inputs, output: FACTOR * output)
"""


def llama(**changes):
    """With one block: what is tested here does not depend on depth, and each run of the recipe does."""
    return tiny.build("llama", num_hidden_layers=1, **changes)


def quantized(name, **options):
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=QATConfig(bits=8), **options)


def train(model, output, *flags):
    words = ["--model_name_or_path", model, "--output_dir", output, "--train_tokens", 256, *flags]
    main(["train", "--bits", "8", "--max_length", "32", *map(str, words)])


def distillation_loss(model, folder, **options):
    trainer = QATTrainer(model, tiny.arguments(folder), eval_dataset=tiny.dataset(), **options)
    return trainer.evaluate()["eval_loss"]


def stored_names(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:
        return set(file.keys())


@pytest.fixture
def copied(source, tmp_path):
    def copy(name="ada/model"):
        return shutil.copytree(source(num_hidden_layers=1), tmp_path / name)

    return copy


@pytest.fixture
def versions(hub, source, copied):
    """A private repository whose branch v2 has other weights and another template, in a subfolder too."""
    second, tokenizer = copied(name="v2"), tiny.tokenizer()
    llama(seed=2).save_pretrained(second)
    tokenizer.chat_template = "v2"
    tokenizer.save_pretrained(second)
    (second / "README.md").write_text("---\nlicense: mit\n---\n")
    repository = hub.repositories["org/model"] = Repository(private=True)
    repository.add(source(num_hidden_layers=1))
    repository.add(second, "v2")
    repository.add(second, prefix="nested/second/")
    return repository


@pytest.mark.parametrize("place", [{"revision": "v2"}, {"subfolder": "nested/second"}])
def test_all_is_taken_from_the_revision_that_was_loaded(place, versions, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    commit = versions.branches[place.get("revision", "main")]
    model = quantized("org/model", token=TOKEN, cache_dir=tmp_path / "cache", **place)
    calibrate(model, tiny.batches(2))
    versions.commit({}, place.get("revision", "main"))  # the branch moves on
    assert distillation_loss(model, tmp_path) < 1e-3
    assert TOKEN.encode() not in pickle.dumps(model.hf_quantizer.source)

    model.save_pretrained(tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert commit in card.text and (card.data.base_model, card.data.license) == ("org/model", "mit")
    assert commit in (tmp_path / "out/config.json").read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "v2"


@pytest.mark.parametrize(
    "flags", [("--model_revision", "v2"), ("--subfolder", "nested/second", "--train_mode", "scales")]
)
@pytest.mark.slow("flags0")
def test_every_command_opens_the_source_as_it_is_told(flags, versions, tmp_path, capsys):
    out, second, text = tmp_path / "out", llama(seed=2), tmp_path / "text.txt"
    train("org/model", out, *flags, "--attn_implementation", "eager")
    assert (
        tiny.kl(second, load_packed(out)) < 1e-3 and AutoTokenizer.from_pretrained(out).chat_template == "v2"
    )
    for command in "plan", "data":
        main([command, "--model_name_or_path", "org/model", "--train_tokens", "256", *flags])

    text.write_text(" ".join(tiny.sentences(50)))
    for given in (), flags[:2]:  # by itself, the reference is at the commit that the model came from
        capsys.readouterr()
        main(["eval", str(out), "--reference", "org/model", "--text", str(text), "--json", *given])
        assert json.loads(capsys.readouterr().out)["kl"] < 1e-3

    versions.add(out, "ours", prefix="int8/")
    ours = ["org/model", "--model_revision", "ours", "--subfolder", "int8"]
    main(["inspect", *ours])
    assert "Float model: org/model" in capsys.readouterr().out
    main(["export", *ours, "--target", "float", "--output", str(tmp_path / "float")])
    assert tiny.kl(second, AutoModelForCausalLM.from_pretrained(tmp_path / "float")) < 1e-3
    assert (tmp_path / "float/generation_config.json").exists()

    train(out, tmp_path / "again", "--group_size", 32)
    assert tiny.kl(second, load_packed(tmp_path / "again")) < 1e-3


@pytest.mark.parametrize(
    ("files", "message"),
    [({"adapter_config.json": b"{}"}, "merge_and_unload"), ({"model.safetensors": b"cut"}, "cannot be read")],
)
def test_a_hub_source_is_checked_like_a_folder(files, message, versions, tmp_path, capsys):
    versions.add(files)
    with pytest.raises(SystemExit):
        train("org/model", tmp_path / "out", "--train_mode", "scales")
    assert message in capsys.readouterr().err


def test_a_folder_in_the_hubs_cache_is_known_by_its_id(versions, tmp_path):
    quantized(snapshot_download("org/model", revision="v2")).save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "org/model" and versions.branches["v2"] in card.text


def test_a_local_teacher_is_found_without_its_path_and_only_if_unchanged(copied, tmp_path, monkeypatch):
    def reference(output):
        train(tmp_path / "saved", tmp_path / output)
        return json.loads((tmp_path / output / "run.json").read_text())["results"][0]["stage"]

    original = copied()
    quantized(original).save_pretrained(tmp_path / "saved")
    assert not [file for file in (tmp_path / "saved").iterdir() if b"ada/" in file.read_bytes()]
    assert reference("found") == FLOAT

    llama(seed=1).save_pretrained(original)
    assert reference("changed") == SHIPPED

    monkeypatch.setenv("HF_QAT_CACHE", str(tmp_path / "another machine"))
    copied(name="model")
    assert reference("beside") == FLOAT


def test_a_reloaded_teacher_has_the_config_that_was_asked_for(source, tmp_path):
    model = quantized(source(), rms_norm_eps=1.0)
    calibrate(model, tiny.batches(2))
    assert (
        distillation_loss(model, tmp_path) < 1e-3 < 0.1 < distillation_loss(model, tmp_path, teacher=source())
    )


@pytest.mark.parametrize("mode", ["scales", "lora"])
def test_the_index_decides_among_shards(mode, copied, tmp_path):
    folder, model = copied(), llama()
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="200kB")
    llama(seed=1).save_pretrained(tmp_path / "stale", max_shard_size="80kB")
    for file in (tmp_path / "stale").glob("model-*"):
        assert not (folder / file.name).exists()
        shutil.copy(file, folder)
    train(folder, tmp_path / "out", "--train_mode", mode)
    assert tiny.kl(model, load_packed(tmp_path / "out")) < 1e-3


@pytest.mark.parametrize("route", ["python", "full", "scales"])
def test_a_models_own_code_runs_and_travels(route, copied, tmp_path):
    folder, out = copied(), tmp_path / "out"
    for name, content in {
        "own.py": OWN_CODE,
        "factor.py": "FACTOR = 9",
        "private.py": "",
        "own_words.txt": "",
    }.items():
        (folder / name).write_text(content)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.LlamaForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config))
    own = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert tiny.kl(own, llama()) > 0.1

    if route == "python":
        quantized(folder, trust_remote_code=True).save_pretrained(out)
    else:
        train(folder, out, "--trust_remote_code", "--train_mode", route)
    shutil.rmtree(folder)
    main(
        ["export", str(out), "--trust_remote_code", "--target", "float", "--output", str(tmp_path / "float")]
    )
    stock = AutoModelForCausalLM.from_pretrained
    for load, name in (load_packed, out), (stock, out), (stock, tmp_path / "float"):
        assert tiny.kl(own, load(name, trust_remote_code=True)) < 1e-3
    assert (out / "own_words.txt").exists()
    assert not (out / "private.py").exists() and "trust_remote_code=True" in (out / "README.md").read_text()
    with pytest.raises(QATError, match="trust_remote_code"):
        load_packed(out)


def test_side_files_travel_even_if_the_source_is_gone_and_other_files_do_not(copied, tmp_path):
    folder = copied()
    side = [
        "LICENSE",
        "NOTICE.txt",
        "tokenizer.model",
        "additional_chat_templates/tools.jinja",
        "1_Pooling/config.json",
    ]
    others = ["tokenizer_corpus.txt", "train.jsonl", ".env", "training_args.bin", "checkpoint-1/vocab.txt"]
    others += ["train_tokenizer/vocab.txt", "license.key", "license_plates.csv", "customer_vocab.json"]
    for name in side + others:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 3, "_name_or_path": str(folder)}))
    model = quantized(folder)
    shutil.rmtree(folder)
    model.save_pretrained(tmp_path / "out")
    main(["export", str(tmp_path / "out"), "--target", "float", "--output", str(tmp_path / "float")])
    for result in tmp_path / "out", tmp_path / "float":
        assert [json.loads((result / name).read_text())["name"] for name in side] == side
        assert json.loads((result / "preprocessor_config.json").read_text()) == {"size": 3}
        assert not [name for name in others if (result / name).exists()]


def test_an_old_map_of_special_tokens_counts_but_does_not_undo_the_users(copied, tmp_path):
    folder, out = copied(), tmp_path / "out"
    tokens = {"eos_token": "a", "pad_token": {"content": "b", "lstrip": True}}
    (folder / "special_tokens_map.json").write_text(json.dumps(tokens))
    quantized(folder).save_pretrained(out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.special_tokens_map == AutoTokenizer.from_pretrained(folder).special_tokens_map
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("a", "b")
    tokenizer.eos_token = "c"
    tokenizer.save_pretrained(out)
    assert AutoTokenizer.from_pretrained(out).eos_token == "c"


@pytest.mark.parametrize(
    ("architecture", "mode"),
    [("qwen3_5_vision", "full"), ("qwen3_5_vision", "lora"), ("gemma3_vision", "scales")],
)
def test_the_recipe_keeps_a_vision_tower(architecture, mode, source, tmp_path):
    train(source(architecture), tmp_path, "--train_mode", mode)
    original, result = (
        AutoModelForImageTextToText.from_pretrained(each) for each in (source(architecture), tmp_path)
    )
    assert type(result) is type(original) and tiny.kl(original, result) < 1e-3
    tower = {name for name in stored_names(source(architecture)) if "vis" in name}
    assert tower and tower <= stored_names(tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.pipeline_tag == "image-text-to-text"


def test_the_processor_of_a_saved_model_loads(source, tmp_path):
    pytest.importorskip("PIL")
    folder = shutil.copytree(source("llava"), tmp_path / "source")
    processor = {"processor_class": "LlavaProcessor", "patch_size": 4, "image_token": "<end>"}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "CLIPImageProcessor"})
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, quantization_config=QATConfig())
    model.save_pretrained(tmp_path / "out")
    assert (
        AutoProcessor.from_pretrained(tmp_path / "out").to_dict()
        == AutoProcessor.from_pretrained(folder).to_dict()
    )


def test_an_escape_character_in_a_name_is_printed_as_text(copied, tmp_path, capsys, caplog):
    out = tmp_path / "out\x1b[2J"
    train(copied(name="a\x1b[31mb"), out)
    main(["inspect", str(out)])
    main(["compare", str(out)])
    printed = "".join(capsys.readouterr()) + caplog.text
    assert r"a\x1b[31mb" in printed
    for text in printed, (out / "README.md").read_text(), (out / "report.html").read_text():
        assert "\x1b" not in text and "&#27;" not in text
