"""Exports, opened again from their own files."""

import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from benchmarks.export.llama_cpp import MIXED_TEXT
from hf_qat import load_packed
from hf_qat.errors import QATError
from hf_qat.targets.table import export, open_export
from tests import tiny
from tests.targets import models


def opened_alone(folder, target):
    """The export, once the saved model and its source are gone."""
    export(folder, target, output := folder.parent / f"exported.{target}")
    for each in (folder, folder.parent / "original"):
        shutil.rmtree(each)
    return open_export(str(output))


@pytest.mark.parametrize(
    ("target", "architecture", "changes", "settings"),
    [
        *(("gguf", *case, models.with_nvfp4(*case)) for case in models.GGUF_FAMILIES),
        ("gguf", "llama", {}, {"bits": 3}),
        ("gguf", "llama-untied", models.WIDE, models.everywhere("q4_k")),
        ("gguf", "gpt2", {}, {"grid": "iq4_nl", "embedding_bits": 8}),
        ("gptq", "llama", {}, {"bits": 3, "embedding_bits": 8}),
        ("gptq", "llama-untied", {}, {"bits": 2, "symmetric": False}),
        ("gptq", "gpt2", {}, {"group_size": 32}),
        ("gptq", "gemma3_vision", {}, {}),
    ],
)
def test_an_export_has_the_logits_of_its_model(save, target, architecture, changes, settings):
    tokenizer = models.tokenizer("qwen") if architecture == "qwen2" else None
    changes = {**changes, "vocab_size": len(tokenizer)} if tokenizer else changes
    _, folder = save(architecture, changes, tokenizer, **settings)
    rows = tiny.tokens(2, 64)
    expected = tiny.logits(load_packed(folder, dtype=torch.float32), rows)
    found = tiny.logits(opened_alone(folder, target).load(), rows)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", models.TOKENIZERS)
def test_a_gguf_file_has_the_tokenizer_of_its_model(save, kind):
    tokenizer = models.tokenizer(kind)
    tokenizer.add_tokens([models.added_token(kind)])
    tokenizer.chat_template = {"default": "{{ bos_token }}{{ messages[0].content }}", "rag": "other"}
    _, folder = save("llama", {"vocab_size": len(tokenizer) + 3, "eos_token_id": [7, 9]}, tokenizer)
    expected, opened = AutoTokenizer.from_pretrained(folder), opened_alone(folder, "gguf")
    text = MIXED_TEXT + tokenizer.eos_token + f"and<tool> {MIXED_TEXT}" * (kind != "llama2")
    ids = opened.tokenizer.encode(text)
    assert ids == expected.encode(text)
    assert opened.tokenizer.decode(ids) == expected.decode(ids)
    assert opened.tokenizer.get_vocab() == expected.get_vocab()
    assert opened.tokenizer.chat_template == expected.chat_template
    assert opened.skeleton.generation_config.eos_token_id == [tokenizer.eos_token_id, 7, 9]


def test_a_gguf_file_names_no_special_token_beyond_its_embedding(save):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    opened = opened_alone(save(tokenizer=tokenizer)[1], "gguf")
    assert (opened.tokenizer.pad_token, opened.tokenizer.eos_token) == (None, tokenizer.eos_token)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"llama.vocab_size", b"llama.pool_count", "sets llama.pool_count"),
        (b"llama.block_count", b"other.block_count", "lacks 'llama.block_count'"),
        (b"blk.1.ffn_up", b"blk.1.ffn_xx", "lacks the tensor blk.1.ffn_up.weight"),
        (b"\0output.weight", b"\0others.weight", "has the tensor others.weight"),
        (b"gpt-2", b"other", "splits text as 'other'"),
        (b"\0llama", b"\0other", "architecture is 'other'"),
        (b"GGUF", b"FUGG", "not a GGUF file"),
    ],
)
def test_a_gguf_file_that_would_be_misread_is_refused(save, tmp_path, old, new, cause):
    export(save("llama-untied")[1], "gguf", file := tmp_path / "model.gguf")
    file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(QATError, match=cause):
        open_export(str(file))


def test_a_tensor_scale_that_llama_cpp_would_ignore_is_refused(save, tmp_path):
    _, folder = save(grid="nvfp4")
    export(folder, "gguf", file := tmp_path / "model.gguf")
    file.write_bytes(file.read_bytes().replace(b"llama", b"gemma"))
    with pytest.raises(QATError, match=r"has the tensor blk\.0\.ffn_down\.scale"):
        open_export(str(file))


def test_damaged_and_foreign_exports_are_refused(save, tmp_path):
    _, folder = save()
    assert open_export(str(folder)) is None
    export(folder, "gguf", file := tmp_path / "model.gguf")
    whole = file.read_bytes()
    assert open_export(str(file)).weight_bytes == len(whole)
    for size in (10, 1000, gguf.GGUFReader(file).data_offset + 64, len(whole) - 64):
        file.write_bytes(whole[:size])
        with pytest.raises(QATError, match="cut short"):
            open_export(str(file))

    export(folder, "gptq", output := tmp_path / "gptq")
    tensors = {name: each.clone() for name, each in load_file(output / "model.safetensors").items()}
    save_file(tensors, output / "model.safetensors")
    with pytest.raises(QATError, match="not a model for GPTQ as `hf-qat export` wrote it"):
        open_export(str(output))
