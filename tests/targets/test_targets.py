"""What a target says of a plan, before any weight is read."""

import logging
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoConfig

from benchmarks.serving.cases import APPROVED, REFUSED
from hf_qat import QATConfig
from hf_qat.errors import QATError
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.layers.plan import make_plan
from hf_qat.serialization.card import RuntimeCard
from hf_qat.targets.base import Target
from hf_qat.targets.table import TARGETS, TRAINING_TARGETS, check_target, defaults_for, export
from hf_qat.targets.vllm_architectures import ARCHITECTURES
from tests import tiny
from tests.targets.models import WIDE

_LONG_ROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.fixture
def check(source):
    def run(target, architecture="llama", changes=None, **settings):
        config = AutoConfig.from_pretrained(source(architecture), **changes or {})
        with torch.device("meta"):
            model = tiny.auto_class(architecture).from_config(config)
        check_target(target, model, make_plan(model, QATConfig(**settings)).schemes)

    return run


@pytest.mark.parametrize("targets", [["gguf"], ["gguf", "vllm"], TRAINING_TARGETS])
def test_the_defaults_suit_every_target_named(check, caplog, targets):
    defaults = defaults_for(targets)
    for target in targets:
        check(target, group_size=defaults.group_sizes[0], embedding_bits=defaults.embedding_bits)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("target", "case", "fix"),
    [
        ("gguf", {"symmetric": False}, "symmetric=True"),
        ("gguf", {"group_size": 16}, "group_size=32"),
        ("gguf", {"changes": {"intermediate_size": 80}}, "down_proj: name it in modules_to_not_convert"),
        (
            "gguf",
            {"grid": "nvfp4", "changes": {"intermediate_size": 96}},
            "blocks of 64.*'iq4_nl'.*'down_proj'",
        ),
        *(
            ("gguf", {"grid": "nvfp4", "architecture": each}, "tensor scale.*'iq4_nl'.*'mlp' in overrides")
            for each in ("llama-untied", "qwen2", "gemma", "gpt2")
        ),
        ("gguf", {"embedding_bits": 4, "overrides": {"lm_head": {"grid": "nvfp4"}}}, "for 'embed_tokens'"),
        ("gguf", {"architecture": "opt"}, "not a OPTForCausalLM: use target 'gptq'"),
        ("gguf", {"architecture": "llava"}, "use target 'gptq'"),
        ("gguf", {"architecture": "qwen3_moe"}, "norm_topk_prob=True"),
        ("gguf", {"architecture": "qwen3_5_vision"}, "use target 'float'"),
        ("gguf", {"changes": {"hidden_act": "relu"}}, "hidden_act='silu'"),
        ("gguf", {"changes": {"rope_parameters": {**_LONG_ROPE, "rope_theta": 1e4}}}, "longrope"),
        ("gguf", {"architecture": "gemma2"}, "query_pre_attn_scalar=16"),
        ("gguf", {"architecture": "gemma", "changes": {"tie_word_embeddings": False}}, "tied head"),
        ("gptq", {"overrides": {"down_proj": {"bits": 8}}}, "without overrides"),
        ("gptq", {"modules_to_not_convert": ["mlp"]}, "without it in modules_to_not_convert"),
        ("gptq", {"changes": {"intermediate_size": 100}, "group_size": -1}, "32-bit words"),
        ("gptq", {"bits": 5}, "5 bits of .*: train with bits=4 or bits=8"),
        ("gptq", {"signed_scales": True}, "signed_scales=False, or use target 'gguf', 'mlx', 'onnx'"),
        ("vllm", {"signed_scales": True}, "Marlin.*signed_scales=False"),
        ("vllm", {"embedding_bits": 4}, "drop embedding_bits"),
        ("vllm", {"architecture": "gpt2"}, "Conv1D.*'gptq'"),
        ("vllm", {"overrides": {"v_proj": {"bits": 8}}}, "fuses q_proj, k_proj, v_proj"),
        ("vllm", {"modules_to_not_convert": ["up_proj"]}, "fuses gate_proj, up_proj"),
        ("vllm", {"bits": 3}, "use bits=4"),
        ("vllm", {"bits": 8, "symmetric": False}, "use symmetric=True"),
        ("vllm", {"group_size": 16}, "use group_size='auto'"),
        ("vllm", {"architecture": "bert"}, "not known to load a quantized BertForMaskedLM"),
        ("vllm", {"architecture": "gpt_oss"}, "experts of a GptOssForCausalLM.*drop target"),
        ("vllm", {"architecture": "mixtral", "symmetric": False}, "'experts': {'symmetric': True}"),
        ("vllm", {"architecture": "mixtral", "bits": 8, "activations": "int8"}, "drop activations"),
        ("vllm", {"architecture": "mixtral", "overrides": {"experts.1": {"bits": 8}}}, "fuses the experts"),
        ("vllm", {"architecture": "qwen3_5_vision", "overrides": {"in_proj_z": {"bits": 8}}}, "in_proj_qkv"),
        (
            "vllm",
            {"architecture": "deepseek_v3", "overrides": {"q_a_proj": {"bits": 8}}},
            "kv_a_proj_with_mqa",
        ),
        (
            "gguf",
            {"architecture": "mixtral", "overrides": {"1.w2": {"bits": 8}}},
            r"as 'model.layers.0.mlp.experts.\*.w2'",
        ),
        ("gguf", {"architecture": "mixtral", "modules_to_not_convert": ["experts"]}, "grid='q8_0'"),
        ("gptq", {"architecture": "mixtral"}, "quantized experts.*use target 'gguf'"),
        ("vllm", {"activations": "int8"}, "bits=8, group_size=-1"),
        ("gguf", {"bits": 8, "activations": "int8"}, "without activations"),
        ("gptq", {"bits": 8, "activations": "int8-static"}, "without activations"),
        ("gptq", {"grid": "iq4_nl"}, "IQ4_NL: train with grid='int', or use target 'gguf' or 'float'"),
        ("gptq", {"grid": "nvfp4"}, "NVFP4: train with grid='int', or use target 'gguf' or 'float'"),
        (
            "vllm",
            {"grid": "q4_k", "changes": {**WIDE, "head_dim": 64}},
            "Q4_K: train with grid='int' or grid='nvfp4'",
        ),
        ("vllm", {"grid": "iq4_nl", "architecture": "gpt_oss"}, "IQ4_NL: .*, or drop target 'vllm'"),
        ("gguf", {"grid": "mxfp4", "activations": "fp4"}, "without activations"),
        ("vllm", {"grid": "nvfp4", "overrides": {"down_proj": {"bits": 8}}}, "one grid for all layers"),
    ],
)
def test_a_refusal_names_what_works(check, target, case, fix):
    with pytest.raises(QATError, match=fix):
        check(target, **case)


@pytest.mark.parametrize("target", ["coreml", "float"])
def test_only_a_runtime_can_be_trained_for(target):
    with pytest.raises(QATError, match="'vllm', 'gguf', 'mlx', 'onnx', 'libtorch' or 'gptq'"):
        QATConfig(target=target)


@pytest.mark.parametrize(
    ("target", "settings", "advice"),
    [
        ("vllm", {"group_size": 32}, "o_proj over 4 GPUs"),
        ("gguf", {"bits": 2}, "bits=4 is as small"),
        ("gguf", {"bits": 6}, "bits=8 is as small"),
        ("gptq", {"embedding_bits": 8}, "saves no room"),
    ],
)
def test_a_poor_fit_gets_advice(check, caplog, target, settings, advice):
    check(target, **settings)
    assert advice in caplog.text


@pytest.mark.parametrize("name", [*APPROVED, *REFUSED])
def test_vllm_approves_what_its_loaders_were_seen_to_take(check, caplog, name):
    """`make vllm-check` runs the same cases through vLLM."""
    case = {**APPROVED, **REFUSED}[name]
    with pytest.raises(QATError, match="vLLM") if name in REFUSED else nullcontext():
        check("vllm", case.architecture, case.changes, **case.settings)
    assert ("hf_qat", logging.WARNING) not in [(record.name, record.levelno) for record in caplog.records]


def test_gguf_asks_for_the_tokenizer_at_load(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    with pytest.raises(QATError, match="GGUF holds the tokenizer"):
        load_trainable(str(tmp_path), QATConfig(target="gguf"))


@pytest.mark.parametrize("mode", ["full", "lora"])
def test_a_named_target_is_checked_at_load(source, mode):
    model = load_trainable(source(), QATConfig(target="gguf", train_mode=mode))
    grids = {scheme.grid for scheme in model.hf_quantizer.manifest.schemes.values()}
    assert {grid.name for grid in grids} == {"iq4_nl", "q8_0"}
    model = load_trainable(source(), QATConfig(target="gguf", grid="int", train_mode=mode))
    grids = {scheme.grid for scheme in model.hf_quantizer.manifest.schemes.values()}
    assert grids == {IntegerGrid(bits, 32, signed_scales=True) for bits in (4, 8)}
    with pytest.raises(QATError, match="symmetric=True"):
        load_trainable(source(), QATConfig(target="gguf", train_mode=mode, symmetric=False))


@pytest.mark.parametrize(("target", "grid"), [("gguf", "iq4_nl"), ("vllm", "nvfp4")])
def test_a_named_grid_is_checked_at_load(prepare, target, grid):
    schemes = prepare(target=target, grid=grid).hf_quantizer.manifest.schemes
    assert schemes["model.layers.0.mlp.up_proj"].grid.name == grid
    head = Scheme(IntegerGrid(8, 32, signed_scales=True))
    assert schemes.get("lm_head") == (head if target == "gguf" else None)
    with pytest.raises(QATError, match=f"GPTQ cannot hold .* as {grid.upper()}"):
        prepare(target="gptq", grid=grid)


def test_a_new_runtime_needs_only_its_row_in_the_table(prepare, tmp_path, monkeypatch):
    class Other(Target):
        name, title, serve_command, grids = "other", "Other", "other serve", ("nvfp4",)
        card = RuntimeCard(name, "Other reads this {{ model_class }}.")

    monkeypatch.setitem(TARGETS, "other", Other())
    for grid in ("int", "nvfp4"):
        prepare(grid=grid).save_pretrained(tmp_path / grid)
        card = (tmp_path / grid / "README.md").read_text()
        assert ("Other reads this AutoModelForCausalLM." in card) == (grid == "nvfp4")
    with pytest.raises(QATError, match="Other reads a saved model as it is: run `other serve"):
        export(tmp_path / "nvfp4", "other", tmp_path / "out")


def test_each_approved_architecture_is_a_whole_name():
    assert "xlm-roberta:XLMRobertaForSequenceClassification" in ARCHITECTURES
    assert all(name.count(":") == 1 for name in ARCHITECTURES)
