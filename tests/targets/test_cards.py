"""The cards of exports, and the commands that a model's card gives for them."""

import re
import shlex
import shutil
from pathlib import Path

import gguf
import pytest
from huggingface_hub import ModelCard

from benchmarks.export import llama_cpp as llama
from hf_qat.cli import main
from tests import tiny


def export(folder, target, output):
    main(["export", str(folder), "--target", target, "--output", str(output)])


def commands(card):
    blocks = re.findall("```sh\n(.*?)```", card.read_text(), re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def run_python(card):
    code, names = re.search("```python\n(.*?)```", card.read_text(), re.DOTALL)[1], {}
    exec(re.sub('"<.*>"', lambda _: repr(str(card.parent)), code), names)
    return names


@pytest.fixture(scope="module")
def finished(source, tmp_path_factory):
    """A run on a chat model with a licence, which has exported itself."""
    folder = tmp_path_factory.mktemp("finished")
    shutil.copytree(source(max_position_embeddings=128, num_hidden_layers=1), folder / "chat")
    tiny.chat_tokenizer().save_pretrained(folder / "chat")
    (folder / "chat/README.md").write_text("---\nlicense: mit\nbase_model: org/base\n---\n")
    train(folder)
    return folder / "out"


def train(folder, *flags):
    places = ["--model_name_or_path", "chat", "--output_dir", "out"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        main(["train", *places, "--train_tokens=64", "--max_length=32", "--target", "gguf", "gptq", *flags])


def test_every_export_folder_has_a_card_with_the_source_and_the_results(finished, tmp_path):
    export(finished, "gguf", tmp_path / "gguf/my model.gguf")
    export(finished, "gptq", tmp_path / "gptq")
    export(finished, "float", tmp_path / "float")
    own = ModelCard.load(finished / "README.md")
    row = re.search(r"^\| calibrated .*", own.text, re.MULTILINE)[0]
    for folder in (finished / "gptq", *tmp_path.iterdir()):
        card = ModelCard.load(folder / "README.md")
        assert (card.data.license, card.data.base_model) == ("mit", "org/base")
        assert card.data.eval_results == own.data.eval_results and row in card.text
        assert "INT4, groups of 32" in card.text and str(finished.parent) not in card.content
    assert (finished / "gptq/README.md").read_text() == (tmp_path / "gptq/README.md").read_text()
    assert "my model.gguf" in commands(tmp_path / "gguf/README.md")[0]
    assert gguf.GGUFReader(finished / "model.gguf").fields["general.license"].contents() == "mit"

    for folder in (finished, tmp_path / "float"):
        names = run_python(folder / "README.md")
        prompt = names["tokenizer"].decode(names["inputs"]["input_ids"][0])
        assert prompt == "[user]Why is the sky blue?<end>[assistant]" and names["output"].shape[1] > 38


@pytest.mark.usefixtures("llama_cpp")
def test_the_cards_command_runs_the_gguf_file(finished, monkeypatch):
    monkeypatch.chdir(finished)
    program, *flags = next(words for words in commands(finished / "README.md") if "model.gguf" in words)
    assert "[user]Why is the sky blue?" in llama.run(program.removeprefix("llama-"), *flags, "-t", 1)


@pytest.mark.parametrize(
    ("architecture", "settings", "expected"),
    [
        ("llama", {}, ["vllm", "gguf", "mlx", "onnx", "libtorch", "gptq", "float"]),
        ("llama", {"symmetric": False, "overrides": {"down_proj": {"bits": 8}}}, ["onnx", "float"]),
        ("llama", {"bits": 8, "activations": "int8"}, ["vllm"]),
        ("llama", {"grid": "iq4_nl"}, ["gguf", "float"]),
        ("llama", {"grid": "nvfp4"}, ["vllm", "gguf", "float"]),
        ("opt", {"bits": 3}, ["gptq", "float"]),
        ("mixtral", {"group_size": 32}, ["vllm", "gguf", "mlx"]),
    ],
)
def test_a_card_offers_the_exports_that_work(
    prepare, tmp_path, monkeypatch, architecture, settings, expected
):
    prepare(architecture, **settings).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    offered = []
    for program, *words in commands(Path("README.md")):
        if program == "hf-qat" and "libtorch" not in words:  # which would compile
            main(words)
        offered += {"hf-qat": words[3:4], "vllm": ["vllm"]}.get(program, [])
    assert offered == expected


def test_a_gguf_file_adds_nothing_to_a_folder_in_use(save, tmp_path):
    _, folder = save()
    for name in ("README.md", "notes.txt"):
        (mine := tmp_path / f"with {name}").mkdir()
        (mine / name).write_text("Mine.")
        export(folder, "gguf", mine / "model.gguf")
        assert {file.name for file in mine.iterdir()} == {name, "model.gguf"}
        assert (mine / name).read_text() == "Mine."


@pytest.mark.parametrize(("target", "output"), [("gguf", "out/model.gguf"), ("gptq", "out")])
def test_an_exports_card_follows_the_export_until_it_is_edited(save, tmp_path, target, output):
    card = tmp_path / "out/README.md"
    for bits in (4, 8):
        export(save(bits=bits)[1], target, tmp_path / output)
        assert f"INT{bits}" in card.read_text()
    card.write_text("Mine.")
    export(save()[1], target, tmp_path / output)
    assert card.read_text() == "Mine."


def test_a_runs_export_is_pushed_with_its_card_and_edits_stay(finished, tmp_path, hub):
    shutil.copytree(finished.parent, tmp_path, dirs_exist_ok=True)
    card, push = tmp_path / "out/gptq/README.md", ["--push_to_hub", "--hub_model_id", "me/model"]
    train(tmp_path, *push, "--max_kl=9")
    assert hub.repositories["me/model"].files["gptq/README.md"] == card.read_bytes()
    for text, flags in ("Mine.", ["--max_kl=8"]), ("Still mine.", ["--seed=1", "--overwrite_output_dir"]):
        card.write_text(text)
        train(tmp_path, *push, *flags)
        assert hub.repositories["me/model"].files["gptq/README.md"].decode() == card.read_text() == text


def test_the_results_of_an_earlier_model_in_the_folder_are_not_claimed(finished, prepare, tmp_path):
    shutil.copytree(finished, tmp_path / "out")
    prepare(target="gguf").save_pretrained(tmp_path / "out")
    export(tmp_path / "out", "float", tmp_path / "float")
    assert ModelCard.load(tmp_path / "float/README.md").data.eval_results is None
