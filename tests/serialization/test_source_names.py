"""Every tensor of the source reaches the saved model, under the source's name."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

from hf_qat import QATConfig, QuantizerPlugin, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.load import load_float
from hf_qat.serialization.source import Source
from hf_qat.serialization.writer import write_float_model
from hf_qat.targets.table import export
from tests import tiny
from tests.tiny import assert_same

PACKING = ("weight_scale", "weight_shape", "weight_zero_point", "input_scale")
MIXED = {"overrides": {"o_proj": {"bits": 8}}, "modules_to_not_convert": ["layers.1.self_attn.q_proj"]}
MTP = {
    "mtp.fc.weight": (64, 128),
    "mtp.norm.weight": (64,),
    "mtp.layers.0.mlp.experts.gate_up_proj": (2, 8, 64),
}
LAST_LAYER = {"model.layers.2.eh_proj.weight": (64, 128), "model.layers.2.enorm.weight": (64,)}


def stored(folder):
    return {
        key: each.clone() for file in folder.glob("*.safetensors") for key, each in load_file(file).items()
    }


def float_names(folder):
    return {key.removesuffix("_packed") for key in stored(folder) if not key.endswith(PACKING)}


def quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def listed(name, entries):
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in entries)


def make_source(folder, architecture, rename=str, extra=None, **changes):
    """As the makers' files are: the real Gemma 3 and LLaVA have a `vision_model` inside their tower."""
    tiny.build(architecture, **changes).save_pretrained(folder)
    tensors = {
        rename(k.replace("vision_tower.", "vision_tower.vision_model.")): t for k, t in stored(folder).items()
    }
    tensors |= {
        key: torch.randn(shape) if isinstance(shape, tuple) else shape for key, shape in (extra or {}).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def load(folder, auto=AutoModelForCausalLM, **settings):
    config = AutoConfig.from_pretrained(folder)
    if not hasattr(config, "quantization_config"):
        return auto.from_pretrained(folder, quantization_config=QATConfig(**settings))
    config.quantization_config = QATConfig(**settings)
    return auto.from_pretrained(folder, config=config)


def assert_loads(folder, model, *autos):
    for each in load_packed(folder, dtype=torch.float32), *(auto.from_pretrained(folder) for auto in autos):
        torch.testing.assert_close(tiny.logits(each), tiny.logits(model), atol=1e-4, rtol=0)


def assert_described(folder):
    """As a server reads the config: by the names in the files alone."""
    config, tensors = quantization(folder), stored(folder)
    for key, tensor in tensors.items():
        module, _, leaf = key.rpartition(".")
        if leaf == "weight_packed":
            groups = [g for g in config["config_groups"].values() if listed(module, g["targets"])]
            (group,) = groups or [g for g in config["config_groups"].values() if "Linear" in g["targets"]]
            assert tensor.shape[1] * 32 == tensors[f"{module}.weight_shape"][1] * group["weights"]["num_bits"]
            assert not listed(module, config["ignore"]), module
        elif leaf == "weight" and tensor.ndim == 2 and "embed" not in module:
            assert listed(module, config["ignore"]), module


@pytest.mark.parametrize("settings", [{}, MIXED], ids=["default", "mixed"])
@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gemma3_vision", "llava"])
def test_tensors_ignore_and_targets_have_the_names_of_the_source(architecture, settings, tmp_path):
    auto, source = tiny.auto_class(architecture), make_source(tmp_path / "float", architecture)
    model = tiny.disturb(load(source, auto, **settings))
    model.save_pretrained(tmp_path / "out")
    assert float_names(tmp_path / "out") == float_names(source)
    assert_described(tmp_path / "out")
    assert_loads(tmp_path / "out", model, auto)
    assert quantization(tmp_path / "out")["hf_qat"]["format_version"] == (
        1 if architecture == "qwen3_moe" else 2
    )


@pytest.mark.parametrize("mode", ["full", "lora"])
@pytest.mark.parametrize("between", ["checkpoint-1", "first"])
@pytest.mark.parametrize("architecture", ["mixtral", "gemma3_vision"])
def test_names_and_carried_tensors_outlast_further_training(architecture, between, mode, tmp_path):
    auto, source = tiny.auto_class(architecture), make_source(tmp_path / "float", architecture, extra=MTP)
    original, model = stored(source), tiny.disturb(load(source, auto, train_mode=mode))
    (source / "model.safetensors").write_bytes(bytes((source / "model.safetensors").stat().st_size))
    model.save_pretrained(tmp_path / between)
    again = load(tmp_path / between, auto, train_mode=mode)
    assert_same(tiny.weights(again), tiny.weights(model))
    shutil.rmtree(tmp_path / between)
    again.save_pretrained(tmp_path / "out", max_shard_size="50KB")
    load_packed(tmp_path / "out").save_pretrained(tmp_path / "repacked")
    for folder in tmp_path / "out", tmp_path / "repacked":
        assert float_names(folder) == set(original)
        assert_same({key: stored(folder)[key] for key in MTP}, {key: original[key] for key in MTP})
        assert_described(folder)


@pytest.mark.parametrize("extra", [MTP, LAST_LAYER], ids=["mtp", "last layer"])
@pytest.mark.parametrize("mode", ["full", "scales"])
def test_carried_tensors_survive_resuming_and_reach_the_export(extra, mode, tmp_path, caplog):
    source = make_source(tmp_path / "float", "llama", extra=extra)
    arguments = tiny.arguments(tmp_path / "run", max_steps=2, save_strategy="steps", save_steps=1)
    for checkpoint in None, str(tmp_path / "run/checkpoint-1"):
        model = load(source, train_mode=mode)
        Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(0)]).train(
            checkpoint
        )
    model.save_pretrained(tmp_path / "out")
    assert_loads(tmp_path / "out", model, AutoModelForCausalLM)
    assert not model.load_state_dict(stored(tmp_path / "run/checkpoint-2"), strict=False).unexpected_keys
    assert all(
        listed(key.rpartition(".")[0], quantization(tmp_path / "out")["ignore"]) for key in list(extra)[::2]
    )
    export(tmp_path / "out", "float", tmp_path / "plain")
    export(tmp_path / "run/checkpoint-1", "gptq", tmp_path / "gptq")
    for folder in "out", "plain", "gptq":
        assert_same(
            {key: stored(tmp_path / folder)[key] for key in extra},
            {key: stored(source)[key] for key in extra},
        )


def test_channel_scaling_leaves_what_carried_tensors_read(tmp_path):
    extra = {**MTP, "model.layers.1.self_attn.v_scale": (1,)}
    source = make_source(tmp_path / "float", "llama-untied", extra=extra)
    model, original = load(source), stored(source)
    calibrate(model, tiny.batches(), reconstruction_passes=0)
    model.save_pretrained(tmp_path / "out")
    saved = stored(tmp_path / "out")
    assert not torch.equal(*(each["model.layers.0.input_layernorm.weight"] for each in (saved, original)))
    for key in "model.norm", "model.embed_tokens", "lm_head", "model.layers.1.input_layernorm":
        assert_same(saved[f"{key}.weight"], original[f"{key}.weight"])


@pytest.mark.parametrize("between", [None, "checkpoint-1", "first"])
@pytest.mark.parametrize("settings", [{}, MIXED, {"embedding_bits": 8}], ids=["default", "mixed", "packed"])
def test_a_language_model_loaded_alone_is_saved_with_its_tower(between, settings, tmp_path):
    source = make_source(tmp_path / "float", "qwen3_5_vision", extra=MTP)
    model = tiny.disturb(load(source, **settings))
    assert type(model).__name__ == "Qwen3_5ForCausalLM"
    if between:
        model.save_pretrained(tmp_path / between)
        model = load(tmp_path / between, **settings)
    model.save_pretrained(tmp_path / "out")
    assert float_names(tmp_path / "out") == float_names(source)
    assert_loads(tmp_path / "out", model, AutoModelForCausalLM, transformers.AutoModelForImageTextToText)
    tower = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out").model.visual
    assert_same(tower.state_dict(), tiny.build("qwen3_5_vision").model.visual.state_dict())
    if "embedding_bits" not in settings:
        assert_described(tmp_path / "out")


@pytest.mark.parametrize("settings", [{}, {"embedding_bits": 4}, {"embedding_bits": 8}])
def test_the_text_only_class_itself_reads_a_whole_model(settings, prepare, tmp_path):
    model = prepare("qwen3_5_vision", **settings)
    model.save_pretrained(tmp_path / "out")
    assert_loads(tmp_path / "out", model, transformers.Qwen3_5ForCausalLM)
    if settings:  # these are expanded on loading, and then are float models
        type(model).from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "expanded")
        assert load_float(str(tmp_path / "expanded")).lm_head.weight.equal(model.lm_head.weight)


def test_a_class_that_finds_none_of_its_layers_is_refused(source):
    with pytest.raises(QATError, match="Gemma3ForCausalLM finds none of its layers"):
        transformers.Gemma3ForCausalLM.from_pretrained(
            source("gemma3_vision"), quantization_config=QATConfig()
        )


def test_a_quantized_tower_is_not_left_behind(tmp_path):
    source = make_source(tmp_path / "float", "qwen3_5_vision")
    whole = load(source, transformers.AutoModelForImageTextToText, overrides={"visual.*.mlp": {"bits": 8}})
    whole.save_pretrained(tmp_path / "out")
    with pytest.raises(QATError, match="load the model as a Qwen3_5ForConditionalGeneration"):
        load(tmp_path / "out")


def test_a_source_without_the_prefix_keeps_its_names_but_not_its_masks(tmp_path):
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    source = make_source(tmp_path / "float", "gpt2", lambda key: key.removeprefix("transformer."), masks)
    model = load(source)
    model.save_pretrained(tmp_path / "out")
    assert float_names(tmp_path / "out") == float_names(source) - set(masks)
    assert list(quantization(tmp_path / "out")["hf_qat"]["settings"]["dropped"]) == list(masks)
    assert_loads(tmp_path / "out", model, AutoModelForCausalLM)
    export(tmp_path / "out", "float", tmp_path / "plain")
    assert float_names(tmp_path / "plain") == float_names(tmp_path / "out")


def test_pickled_weights_are_carried_too(tmp_path):
    source = make_source(tmp_path / "float", "mixtral", extra=MTP)
    original = stored(source)
    torch.save(original, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    load(source).save_pretrained(tmp_path / "out")
    assert float_names(tmp_path / "out") == set(original)
    assert_same(stored(tmp_path / "out")["mtp.fc.weight"], original["mtp.fc.weight"])


@pytest.mark.parametrize(
    ("auto", "options", "gone"),
    [
        (transformers.AutoModelForSequenceClassification, {}, "lm_head."),
        (AutoModelForCausalLM, {"num_hidden_layers": 1}, "model.layers.1."),
    ],
)
def test_what_the_user_left_out_is_listed_and_not_carried(auto, options, gone, tmp_path):
    source = make_source(tmp_path / "float", "llama-untied", extra=MTP)
    auto.from_pretrained(source, quantization_config=QATConfig(), **options).save_pretrained(tmp_path / "out")
    dropped = {key for key in stored(source) if key.startswith(gone)}
    assert float_names(source) - float_names(tmp_path / "out") == dropped
    assert set(quantization(tmp_path / "out")["hf_qat"]["settings"]["dropped"]) == dropped


def test_a_save_that_would_lose_a_tensor_raises(prepare, tmp_path):
    model = prepare("llava")
    model.model.multi_modal_projector = None
    with pytest.raises(QATError, match=r"no longer has multi_modal_projector\.linear_1"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_lost_carried_tensor_is_noticed(tmp_path):
    load(make_source(tmp_path / "float", "llama", extra=MTP)).save_pretrained(tmp_path / "out")
    tensors = stored(tmp_path / "out")
    del tensors["mtp.fc.weight"]
    save_file(tensors, tmp_path / "out/model.safetensors", {"format": "pt"})
    with pytest.raises(QATError, match=r"mtp\.fc\.weight"):
        load_packed(tmp_path / "out")


@pytest.mark.parametrize("architecture", ["mixtral", "gemma3_vision"])
def test_a_float_model_is_saved_as_its_source_was(architecture, tmp_path):
    source = Source.open(make_source(tmp_path / "float", architecture, extra=MTP))
    write_float_model(load_float(source), source, tmp_path / "out")
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "float"))


@pytest.mark.parametrize("architecture", ["gpt_oss", "mixtral"])
def test_experts_that_stay_in_float_are_saved_as_they_came(architecture, tmp_path):
    source, settings = make_source(tmp_path / "float", architecture), {"modules_to_not_convert": ["experts"]}
    model = load(source, **settings)
    model.save_pretrained(tmp_path / "first")
    load(tmp_path / "first", **settings).save_pretrained(tmp_path / "second")
    load_packed(tmp_path / "second").save_pretrained(tmp_path / "third")
    experts = {key: tensor for key, tensor in stored(source).items() if ".experts." in key}
    for name in "first", "second", "third":
        assert_same(
            {key: each for key, each in stored(tmp_path / name).items() if ".experts." in key}, experts
        )
        assert_loads(tmp_path / name, model, AutoModelForCausalLM)
