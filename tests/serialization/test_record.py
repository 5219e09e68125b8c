import hashlib
import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hf_qat import QATConfig, load_packed
from hf_qat.cli import main
from hf_qat.errors import QATError
from tests import tiny


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_users_files_stay(prepare, tmp_path):
    for name in "vocab.txt", "tokenizer.model", "README.md", "model-old.safetensors", "chat_template.jinja":
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    prepare().save_pretrained(tmp_path, max_shard_size="30kB")
    (model := prepare("qwen3")).save_pretrained(tmp_path)
    assert before.items() <= contents(tmp_path).items() and not list(tmp_path.glob("model-0*"))
    tiny.assert_same(tiny.weights(load_packed(tmp_path)), tiny.weights(model))


def test_our_own_files_are_replaced_until_they_are_edited(prepare, source, tmp_path):
    shutil.copytree(source(), tmp_path / "chat")
    (tmp_path / "chat/chat_template.jinja").write_text("another model's")
    config, out = prepare().hf_quantizer.quantization_config, tmp_path / "out"
    tiny.auto_class("llama").from_pretrained(tmp_path / "chat", quantization_config=config).save_pretrained(
        out
    )
    prepare(bits=3).save_pretrained(out)
    assert (
        "INT3" in (out / "README.md").read_text() and AutoTokenizer.from_pretrained(out).chat_template is None
    )

    (out / "README.md").write_text(edited := (out / "README.md").read_text() + "Mine.")
    for _ in range(2):
        prepare(bits=2).save_pretrained(out)
        assert (out / "README.md").read_text() == edited


def test_an_edited_card_and_report_outlive_new_gates(source, tmp_path):
    words = [
        "train",
        "--model_name_or_path",
        source(num_hidden_layers=1),
        "--output_dir",
        str(tmp_path),
        "--train_tokens",
        "256",
    ]
    main(words)
    main([*words, "--max_kl", "7"])
    assert "limit of 7" in (tmp_path / "README.md").read_text()
    for name in "README.md", "report.html":
        (tmp_path / name).write_text("Mine.")
    main([*words, "--max_kl", "9"])
    assert {(tmp_path / name).read_text() for name in ("README.md", "report.html")} == {"Mine."}
    (tmp_path / "README.md").unlink()
    main([*words, "--max_kl", "9"])
    assert "limit of 9" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("name", ["adapter_config.json", "model.safetensors"])
def test_a_file_of_the_users_that_would_be_loaded_instead_is_refused(name, prepare, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(QATError, match=name):
        prepare().save_pretrained(tmp_path, max_shard_size="30kB")
    assert contents(tmp_path) == {Path(name): b"mine"}


@pytest.mark.parametrize("locked", ["model.safetensors", "tokenizer.json", "hf_qat_files.json"])
@pytest.mark.parametrize("shard_size", ["1GB", "30kB"])
def test_a_file_that_windows_has_locked_leaves_the_earlier_save_whole(
    locked, shard_size, prepare, tmp_path, monkeypatch
):
    prepare().save_pretrained(tmp_path)
    before = contents(tmp_path)

    def guarded(method):
        def call(*paths, **options):
            if tmp_path / locked in paths:
                raise PermissionError("The file is open in another process")
            return method(*paths, **options)

        return call

    for name in "replace", "unlink":
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    with pytest.raises(QATError, match="intact"):
        prepare(bits=3).save_pretrained(tmp_path, max_shard_size=shard_size)
    assert contents(tmp_path) == before


def test_another_variant_stays_while_it_fits_the_config(prepare, tmp_path):
    model = prepare()
    for variant in None, "second":
        model.save_pretrained(tmp_path, variant=variant)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    prepare(bits=3).save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["model.safetensors"]


def test_a_save_over_another_model_leaves_none_of_it_in_force(prepare, tmp_path):
    tiny.build("llama").save_pretrained(tmp_path, max_shard_size="100kB")
    other = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])), chat_template="A")
    other.save_pretrained(tmp_path)
    shards = {name: content for name, content in contents(tmp_path).items() if "-of-" in name.name}
    for bits in 4, 3:
        prepare(bits=bits).save_pretrained(tmp_path)
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert set(index["weight_map"].values()) == {"model.safetensors"}
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert (len(tokenizer), tokenizer.chat_template) == (tiny.VOCABULARY, None)
    assert shards and shards.items() <= contents(tmp_path).items()


def test_a_users_file_under_the_name_of_the_only_vocabulary_is_refused(source, tmp_path):
    folder = shutil.copytree(source("bert"), tmp_path / "source", ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / "vocab.txt").write_text("[UNK]\ncat\n")
    (tmp_path / "vocab.txt").write_text("mine")
    model = tiny.auto_class("bert").from_pretrained(folder, quantization_config=QATConfig())
    with pytest.raises(QATError, match=r"vocab\.txt"):
        model.save_pretrained(tmp_path)


def test_a_record_cannot_reach_outside_its_folder(prepare, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "thesis.txt").write_bytes(b"mine")
    names = dict.fromkeys(
        ["../thesis.txt", str(tmp_path / "thesis.txt")], hashlib.sha256(b"mine").hexdigest()
    )
    (tmp_path / "out/hf_qat_files.json").write_text(json.dumps({"sha256": names}))
    prepare().save_pretrained(tmp_path / "out")
    assert (tmp_path / "thesis.txt").exists()


def test_a_folder_of_the_first_release_is_known_without_a_record(prepare, tmp_path, pytestconfig):
    released = pytestconfig.rootpath / "tests/compatibility/version-1/compressed-tensors/model"
    shutil.copytree(released, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "of the earlier model"}')
    seal = "<!-- Written by hf_qat, which replaces this card only while it is unedited: {} -->\n"
    (tmp_path / "README.md").write_text("Old\n" + seal.format(hashlib.sha256(b"Old\n").hexdigest()[:12]))
    prepare(bits=3).save_pretrained(tmp_path, max_shard_size="30kB")
    assert "INT3" in (tmp_path / "README.md").read_text() and not (tmp_path / "model.safetensors").exists()
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template is None


def test_a_part_of_the_model_is_not_saved_with_latent_weights(prepare, tmp_path):
    with pytest.raises(QATError, match="save the whole model"):
        prepare().model.save_pretrained(tmp_path)
    assert not contents(tmp_path)
