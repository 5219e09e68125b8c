"""The ONNX export, run by onnxruntime-genai itself."""

import json
import re
import sys

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.export.llama_cpp import MIXED_TEXT
from benchmarks.runtimes.runners import ONNX, keep_inputs_in_fp32
from hf_qat.errors import QATError
from hf_qat.targets.onnx.target import DECODERS
from hf_qat.targets.table import export, open_export
from tests import tiny
from tests.targets import models

og = pytest.importorskip("onnxruntime_genai")
_LONG = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_LONG |= {"short_factor": [1.0, 1.5] * 4, "long_factor": [4.0] * 8}
FAMILIES = [
    (architecture, changes)
    for architecture, changes in models.GGUF_FAMILIES
    if architecture not in ("gemma3_vision", "gpt2", *tiny.MIXTURES)
    and "original_max_position_embeddings" not in changes
] + [
    ("phi3", {**models.GGUF_FAMILIES[-1][1], "hidden_size": 128, "rope_parameters": _LONG}),
    ("mistral", {"sliding_window": 8}),
    ("llama", {"sliding_window": 8}),  # which transformers ignores
    ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    ("gemma", {"hidden_size": 96}),  # whose square root is not whole
]
SCHEMES = {
    "mixed bits": {"embedding_bits": 8, "overrides": {"q_proj": {"bits": 2}, "mlp": {"bits": 8}}},
    "two bits": {"bits": 2, "embedding_bits": 2},
    "zero points": {
        "symmetric": False,
        "group_size": 64,
        "overrides": {"q_proj": {"bits": 2}, "mlp": {"bits": 8}},
    },
    "groups": {"group_size": -1, "overrides": {"q_proj": {"group_size": 16}}},
    "float layers": {"modules_to_not_convert": ["embed_tokens", "o_proj"]},
}


def assert_runs_as(model, saved):
    export(saved, "onnx", folder := saved.parent / "onnx")
    model.set_attn_implementation("eager")  # which alone has Gemma 2's cap on the scores
    expected, parts = tiny.logits(model, ids := tiny.tokens(1, 40)), models.in_parts(ids[0])
    rounded = ONNX(folder).logits(parts)
    assert torch.kl_div(rounded.log_softmax(-1), expected[0].softmax(-1)).sum(-1).mean() < 1e-3
    keep_inputs_in_fp32(folder)
    torch.testing.assert_close(ONNX(folder).logits(parts), expected[0], rtol=0, atol=1e-3)
    reread = open_export(str(folder), attn_implementation="eager").load()
    torch.testing.assert_close(tiny.logits(reread, ids), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("architecture", "changes"), FAMILIES)
def test_logits_are_ours(save, architecture, changes):
    tokenizer = models.tokenizer("qwen" if architecture == "qwen2" else "gpt2")
    assert_runs_as(*save(architecture, {**changes, "vocab_size": len(tokenizer)}, tokenizer, target="onnx"))


def test_every_family_is_run():
    assert {type(models.build(name, **changes)).__name__ for name, changes in FAMILIES} == DECODERS.keys()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_are_ours_in_each_scheme(save, scheme):
    assert_runs_as(*save(target="onnx", **SCHEMES[scheme]))


def test_a_tied_head_is_stored_once(save, tmp_path):
    _, saved = save(changes={"vocab_size": 4096}, target="onnx")
    export(saved, "onnx", tmp_path / "onnx")
    exported = sum(file.stat().st_size for file in (tmp_path / "onnx").glob("model.*"))
    assert exported < 1.2 * (saved / "model.safetensors").stat().st_size


@pytest.mark.parametrize("kind", ["gpt2", "qwen", "llama3", "tekken", "phi4"])
def test_token_ids_are_the_tokenizers(save, tmp_path, kind):
    tokenizer = models.tokenizer(kind)
    tokenizer.chat_template = tiny.TEMPLATE
    _, saved = save("llama", {"vocab_size": len(tokenizer)}, tokenizer, target="onnx")
    export(saved, "onnx", tmp_path / "onnx")
    text, theirs = MIXED_TEXT + tokenizer.eos_token + "and", og.Tokenizer(str(tmp_path / "onnx"))
    assert theirs.encode(text).tolist() == AutoTokenizer.from_pretrained(saved).encode(
        text, add_special_tokens=False
    )


def test_a_prompt_may_end_with_a_stop_token(save, tmp_path):
    model, saved = save(changes={"pad_token_id": 3})
    export(saved, "onnx", tmp_path / "onnx")
    keep_inputs_in_fp32(tmp_path / "onnx")
    generator = og.Generator(runtime := og.Model(str(tmp_path / "onnx")), og.GeneratorParams(runtime))
    generator.append_tokens(prompt := [5, 6, 0])
    expected = tiny.logits(model, torch.tensor([prompt]))[0, -1]
    torch.testing.assert_close(torch.tensor(generator.get_logits()).flatten(), expected, rtol=0, atol=1e-3)


def test_a_reply_stops_and_is_sampled_as_the_model_says(save, tmp_path):
    _, saved = save(changes={"eos_token_id": [7, 9]})
    stated = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    (saved / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9], **stated}))
    export(saved, "onnx", tmp_path / "onnx")
    model = og.Model(str(tmp_path / "onnx"))
    options = og.GeneratorParams(model).get_search_options()
    assert {key: options[key] for key in stated} == pytest.approx(stated)
    assert list(og.Tokenizer(model).eos_token_ids) == [7, 9, 0]


@pytest.mark.parametrize(
    ("architecture", "changes", "settings", "message"),
    [
        ("llama", {}, {"bits": 3}, "train with bits=4"),
        ("llama", {}, {"embedding_bits": 6}, "train with embedding_bits=8"),
        ("llama", {}, {"group_size": 8}, "train with group_size=16"),
        ("llama", {}, {"grid": "mxfp4"}, "train with grid='int'"),
        ("llama", {"head_dim": 24}, {}, "in multiples of 16"),
        ("mixtral", {}, {}, "not a MixtralForCausalLM: use target .*'mlx'"),
    ],
)
def test_what_it_cannot_hold_is_refused_on_loading(save, architecture, changes, settings, message):
    with pytest.raises(QATError, match=message):
        save(architecture, changes, target="onnx", **settings)


@pytest.mark.parametrize("kind", ["smollm", "llama2", "gemma"])
def test_a_tokenizer_that_it_would_run_differently_is_refused_on_loading(save, kind):
    """These have merges across the places at which the runtime splits a text."""
    tokenizer = models.tokenizer(kind)
    with pytest.raises(QATError, match="other tokens than this tokenizer"):
        save("llama", {"vocab_size": len(tokenizer)}, tokenizer, target="onnx")


def test_a_missing_package_is_named_on_loading(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)
    with pytest.raises(QATError, match=r"pip install 'hf-qat\[onnx\]'"):
        save(target="onnx")
    assert "--target onnx" in (save()[1] / "README.md").read_text()


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer, tiny.chat_tokenizer])
def test_the_script_on_its_card_writes_our_reply(save, tmp_path, monkeypatch, tokenizer):
    model, saved = save(tokenizer=tokenizer(), target="onnx")
    export(saved, "onnx", folder := tmp_path / "onnx")
    keep_inputs_in_fp32(folder)
    monkeypatch.chdir(folder)
    exec(re.search(r"```python(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], names := {})
    ours = model.generate(torch.tensor([names["ids"].tolist()]), max_new_tokens=8, do_sample=False)
    assert names["generator"].get_sequence(0).tolist() == ours[0].tolist()
