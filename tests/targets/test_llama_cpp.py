"""The exported files, run by llama.cpp itself."""

import re
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.export import llama_cpp as llama
from hf_qat import QATConfig, calibrate
from hf_qat.grids.scheme import GGML_GRIDS
from hf_qat.layers.experts import find_experts
from hf_qat.targets.table import export
from tests import tiny
from tests.targets import models

pytestmark = pytest.mark.usefixtures("llama_cpp")


def kl_from(model, folder):
    """The KL divergence from the model's predictions to llama.cpp's, on the export of its saved `folder`."""
    export(folder, "gguf", file := folder.parent / "model.gguf")
    (text := folder.parent / "text").write_text(" ".join(tiny.sentences(20)))
    ids, found = llama.predictions(file, text, length=64, chunks=2)
    pairs = zip(llama.own_predictions(model, ids).flatten(0, 1), found.flatten(0, 1), strict=True)
    by_token = sorted(llama.kl(*pair) for pair in pairs)
    # Where two experts nearly tie, the rounding of activations sends a token to the other.
    return fmean(by_token[:-3] if find_experts(model) else by_token)


@pytest.mark.parametrize(("architecture", "changes"), models.GGUF_FAMILIES)
def test_predictions_are_ours(save, architecture, changes):
    tokenizer = models.tokenizer("qwen") if architecture == "qwen2" else tiny.tokenizer()
    changes = {**changes, "vocab_size": len(tokenizer)}
    model, folder = save(architecture, changes, tokenizer, **models.with_nvfp4(architecture, changes))
    assert kl_from(model, folder) < 3e-4  # rounding the activations costs up to 1e-4


def test_predictions_are_ours_in_its_own_grids(save):
    changes = {**models.DEEP_AND_WIDE, "initializer_range": 0.04}
    model, folder = save("llama-untied", changes, **models.mixing([*GGML_GRIDS, "mxfp4"]))
    assert kl_from(model, folder) < 5e-4  # K-quants round the activations in blocks of 256, which costs 2e-4


@pytest.mark.parametrize("kind", models.TOKENIZERS)
def test_token_ids_are_the_tokenizers(save, tmp_path, kind):
    tokenizer = models.tokenizer(kind)
    tokenizer.add_tokens([models.added_token(kind)])
    _, folder = save("llama", {"vocab_size": len(tokenizer) + 3}, tokenizer)
    export(folder, "gguf", file := tmp_path / "model.gguf")
    text = llama.MIXED_TEXT + tokenizer.eos_token
    if kind != "llama2":  # there llama.cpp adds a space after an added token, and the export warns of it
        text += f"and<tool> {llama.MIXED_TEXT}"
    assert llama.token_ids(file, text) == AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize("settings", [{}, {"grid": "int", "embedding_bits": 8}])
def test_outliers_before_the_head_of_gpt2_do_no_harm(tmp_path, settings):
    original = tiny.build("gpt2")
    with torch.no_grad():  # as in OpenAI's model, where they shift all logits alike
        original.transformer.ln_f.bias[[3, 40]] = 200
        original.transformer.wte.weight[:, [3, 40]] = 0
    for part in (original, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "original")
    config = QATConfig(target="gguf", **settings)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "original", quantization_config=config)
    calibrate(model, tiny.batches(1), steps=[])
    model.save_pretrained(tmp_path / "saved")
    assert kl_from(model, tmp_path / "saved") < 3e-4


def test_a_name_does_not_make_llama_cpp_drop_spaces(tmp_path):
    for part in (tiny.build("llama"), tokenizer := tiny.tokenizer()):
        part.save_pretrained(original := tmp_path / "taught-by-Phi-3")
    model = AutoModelForCausalLM.from_pretrained(original, quantization_config=QATConfig(target="gguf"))
    model.save_pretrained(tmp_path / "saved")
    export(tmp_path / "saved", "gguf", file := tmp_path / "model.gguf")
    assert b"taught-by-Phi 3" in file.read_bytes()
    assert llama.token_ids(file, "a<end> b") == tokenizer.encode("a<end> b")


def test_every_stop_token_ends_a_reply(save, tmp_path):
    stops = [0, 7, 9, 11, 13, 15]
    _, folder = save(changes={"eos_token_id": stops})
    export(folder, "gguf", file := tmp_path / "model.gguf")
    log = llama.run("tokenize", "-m", file, "-p", "a")
    assert sorted(map(int, re.findall(r"EOG token += (\d+)", log))) == stops


def test_a_chat_goes_through_the_template(save, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[reply]"
    _, folder = save(tokenizer=tokenizer)
    export(folder, "gguf", file := tmp_path / "model.gguf")
    flags = ["--jinja", "-cnv", "--single-turn", "--verbose-prompt", "-n", 1, "-c", 64, "-t", 1]
    # llama.cpp logs from another thread, and a busy machine can end the run before that has written.
    logs = (llama.run("completion", "-m", file, "-p", "Hello", *flags) for _ in range(5))
    assert any("[user] Hello\n[reply]" in log for log in logs)
