"""The MLX export, run by mlx-lm itself."""

import re
import shlex
import sys

import pytest
import torch

from benchmarks.runtimes.runners import MLX
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.load import load_float
from hf_qat.targets.mlx.families import DECODERS
from hf_qat.targets.table import export, open_export
from tests import tiny
from tests.targets import models

mx = pytest.importorskip("mlx.core")
FAMILIES = [
    (architecture, changes)
    for architecture, changes in models.GGUF_FAMILIES
    if architecture not in ("gemma", "gemma2", "gemma3_vision", "phi3")
] + [
    (
        "phi3",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}},
    ),
    (
        "qwen2",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "tie_word_embeddings": True},
    ),
    ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    (
        "gemma3_text",
        {"tie_word_embeddings": False, "layer_types": ["sliding_attention", "full_attention"] * 3},
    ),
]
LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "up_proj")
SCHEMES = {
    "mixed bits": {
        "overrides": {name: {"bits": bits} for name, bits in zip(LAYERS, (2, 3, 5, 6, 8), strict=True)}
    },
    "groups": {"group_size": -1, "overrides": {"q_proj": {"group_size": 32}}, "signed_scales": False},
    "float layers": {"modules_to_not_convert": ["embed_tokens", "lm_head", "o_proj"]},
    "mxfp4": models.everywhere("mxfp4"),
}


def assert_runs_as(model, saved):
    export(saved, "mlx", folder := saved.parent / "mlx")
    expected = tiny.logits(model, ids := tiny.tokens(1, 40))
    found = MLX(folder).logits(models.in_parts(ids[0]))
    torch.testing.assert_close(found, expected[0], rtol=0, atol=1e-3)
    torch.testing.assert_close(tiny.logits(open_export(str(folder)).load(), ids), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("architecture", "changes"), FAMILIES)
def test_logits_are_ours(save, architecture, changes):
    assert_runs_as(*save(architecture, changes, target="mlx"))


def test_every_family_is_run():
    assert {type(models.build(name, **changes)).__name__ for name, changes in FAMILIES} == DECODERS.keys()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_are_ours_in_each_scheme(save, scheme):
    assert_runs_as(*save("llama-untied", target="mlx", **SCHEMES[scheme]))


def test_experts_take_mxfp4(save):
    assert_runs_as(*save("mixtral", target="mlx", overrides={"experts": {"grid": "mxfp4"}}))


def test_experts_take_nvfp4(save, tmp_path):
    """MLX multiplies by their tensor scales only on a GPU, so this compares the weights that it loads."""
    model, saved = save("mixtral", target="mlx", overrides={"experts": {"grid": "nvfp4"}})
    export(saved, "mlx", tmp_path / "mlx")
    loaded = MLX(tmp_path / "mlx").model.layers[1].block_sparse_moe.switch_mlp.down_proj
    for index in range(4):
        parts = loaded.weight[index], loaded.scales[index]
        found = mx.dequantize(*parts, mode="nvfp4", global_scale=loaded.global_scale[index], dtype=mx.float32)
        (expected,) = model.model.layers[1].mlp.experts.layers(index, 1)
        torch.testing.assert_close(
            torch.tensor(found.tolist()), expected.quantized_matrix(), rtol=1e-6, atol=0
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_hold_the_scales_and_biases(prepare, tmp_path, dtype):
    prepare(dtype=dtype, target="mlx", overrides={"mlp": {"bits": 8}}).save_pretrained(
        saved := tmp_path / "saved"
    )
    export(saved, "mlx", tmp_path / "mlx")
    expected = tiny.logits(load_float(str(saved)), ids := tiny.tokens(1))[0]
    found = MLX(tmp_path / "mlx", in_fp32=True).logits(ids.tolist())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "changes", "settings", "message"),
    [
        ("llama", {}, {"symmetric": False}, "offsets would round: train with symmetric=True"),
        ("llama", {}, {"group_size": 16}, "train with group_size=32"),
        ("llama", {}, {"grid": "nvfp4"}, "only in experts.*train with grid='mxfp4' or grid='int'"),
        ("llama", {}, {"grid": "iq4_nl"}, "train with grid='int'"),
        ("llama", {"intermediate_size": 80}, {}, "multiples of 32, and .*down_proj has 80"),
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act='silu', and this one has 'gelu'"),
        ("gemma2", {}, {}, "not a Gemma2ForCausalLM: use target .*'onnx'"),
        ("mistral", {"sliding_window": 8}, {}, "sliding_window=None, and this one has 8"),
        ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, {}, "rope_type='linear'"),
        ("mixtral", {}, {"overrides": {"experts.1": {"bits": 8}}}, "stacks a block's experts"),
        ("mixtral", {}, {"modules_to_not_convert": ["experts"]}, "experts"),
    ],
)
def test_what_it_cannot_hold_is_refused_on_loading(save, architecture, changes, settings, message):
    with pytest.raises(QATError, match=message):
        save(architecture, changes, target="mlx", **settings)


def test_the_command_on_its_card_runs(save, tmp_path, monkeypatch, capsys):
    from mlx_lm.generate import main

    export(save(tokenizer=tiny.chat_tokenizer(), target="mlx")[1], "mlx", folder := tmp_path / "mlx")
    (line,) = re.findall(r"^mlx_lm\.generate.*", (folder / "README.md").read_text(), re.MULTILINE)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", shlex.split(line))
    main()
    assert "Generation: 8 tokens" in capsys.readouterr().out
