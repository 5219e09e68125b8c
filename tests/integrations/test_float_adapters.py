"""A LoRA that was trained on the float model goes on under QAT. The reference is PEFT on the float model."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, QATTrainer, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.load import load_trainable
from tests import tiny

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def learnt(source, tmp_path_factory):
    """An adapter's folder, and the float model with it."""

    @cache
    def make(architecture="llama", seed=0, **options):
        options = {name: list(v) if isinstance(v, tuple) else v for name, v in options.items()}
        config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source(architecture)), config)
        torch.manual_seed(seed)
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.detach().add_(0.06 * torch.randn_like(parameter))
        model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        return folder, model

    return make


def calibrated(model):
    calibrate(model, tiny.batches(4), reconstruction_passes=0)
    return model


def expanded(folder):
    """The stock loader expands the weights at their first use."""
    tiny.logits(model := AutoModelForCausalLM.from_pretrained(folder))
    return model


def teacher_of(model, folder):
    return QATTrainer(model, tiny.arguments(folder), train_dataset=tiny.dataset())._teacher.model


@pytest.mark.parametrize(
    ("architecture", "settings", "options"),
    [
        ("llama", {"bits": 3}, {}),
        ("llama", {"bits": 3, "train_mode": "scales"}, {"modules_to_save": ("lm_head",)}),
        ("llama-untied", {"bits": 8, "activations": "int8", "train_mode": "scales"}, {}),
        ("gpt2", {"symmetric": False}, {"fan_in_fan_out": True}),
    ],
)
def test_it_is_calibrated_as_well_as_if_merged_first(
    architecture, settings, options, learnt, prepare, tmp_path
):
    folder, twin = learnt(architecture, **options)
    model = peft.PeftModel.from_pretrained(prepare(architecture, **settings), folder, is_trainable=True)
    assert tiny.kl(twin, teacher_of(model, tmp_path)) < 1e-4
    calibrated(model)
    assert tiny.kl(twin, teacher_of(model, tmp_path)) < 1e-4

    peft.PeftModel.from_pretrained(tiny.build(architecture), folder).merge_and_unload().save_pretrained(
        tmp_path / "float"
    )
    merged = AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=QATConfig(**settings)
    )
    assert tiny.kl(twin, model) < 1.15 * tiny.kl(twin, calibrated(merged))
    model.save_pretrained(tmp_path / "saved")
    assert tiny.kl(model, load_packed(tmp_path / "saved", dtype=torch.float32)) < 1e-4


@pytest.mark.parametrize("train_mode", ["full", "scales"])
def test_every_adapter_follows_the_scaling_whenever_it_is_loaded(train_mode, learnt, prepare, tmp_path):
    """At 8 bits SmoothQuant scales the channels most, and rounding hides least."""
    model = prepare(bits=8, activations="int8", train_mode=train_mode)
    model = peft.PeftModel.from_pretrained(model, learnt(seed=0)[0], "active")
    model.load_adapter(learnt(seed=1)[0], "resting")
    calibrated(model).load_adapter(learnt(seed=2)[0], "late")
    model.add_adapter("copied", model.peft_config["late"])
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(learnt(seed=3)[1]), "copied")
    for seed, name in enumerate(["active", "resting", "late", "copied"]):
        model.set_adapter(name)
        twin = learnt(seed=seed)[1]
        assert tiny.kl(twin, model) < 0.04 * tiny.kl(twin, tiny.build("llama"))
        assert tiny.kl(twin, teacher_of(model, tmp_path)) < 1e-4
    with model.disable_adapter():
        assert tiny.kl(tiny.build("llama"), model) < 0.003


def test_its_own_norms_and_biases_are_kept_or_refused(learnt, prepare, tmp_path):
    folder, twin = learnt("llama-untied", bias="all", modules_to_save=("input_layernorm",))
    settings = {"bits": 8, "activations": "int8"}
    model = calibrated(peft.PeftModel.from_pretrained(prepare("llama-untied", **settings), folder))
    assert tiny.kl(twin, model) < 0.003
    with model.disable_adapter(), twin.disable_adapter():
        assert tiny.kl(twin, model) < 0.003
    with pytest.raises(QATError, match="teacher="):
        teacher_of(model, tmp_path)
    with pytest.raises(QATError, match="load it before"):
        model.load_adapter(folder, "late")


def test_merged_before_calibration_it_is_still_calibrated(learnt, prepare, tmp_path):
    folder, twin = learnt()
    model = peft.PeftModel.from_pretrained(prepare(train_mode="scales"), folder)
    logits, model = tiny.logits(model), model.merge_and_unload()
    tiny.assert_same(tiny.logits(model), logits)
    assert tiny.kl(twin, teacher_of(model, tmp_path)) < 1e-4
    assert tiny.kl(twin, model) * 0.8 > tiny.kl(twin, calibrated(model))


def test_no_later_run_distils_the_adapter_away(learnt, prepare, tmp_path):
    model = calibrated(peft.PeftModel.from_pretrained(prepare(), learnt()[0]))
    model.save_pretrained(tmp_path / "checkpoint-1")
    model.save_pretrained(tmp_path / "saved")
    resumed = peft.PeftModel.from_pretrained(prepare(), tmp_path / "checkpoint-1")
    tiny.assert_same(tiny.logits(resumed), tiny.logits(model))
    stacked = peft.get_peft_model(model.merge_and_unload(), peft.LoraConfig())
    teacher = teacher_of(load_trainable(str(tmp_path / "saved"), QATConfig(bits=3)), tmp_path)
    torch.testing.assert_close(tiny.logits(teacher), tiny.logits(resumed), atol=1e-4, rtol=0)
    for later in (resumed, stacked):
        with pytest.raises(QATError, match="distilling would undo it"):
            teacher_of(later, tmp_path)


@pytest.mark.parametrize(
    "load",
    [
        AutoModelForCausalLM.from_pretrained,
        expanded,
        lambda folder: load_trainable(str(folder), QATConfig()),
        load_packed,
    ],
)
def test_it_is_refused_on_a_model_that_we_saved(load, learnt, prepare, tmp_path):
    prepare().save_pretrained(tmp_path)
    with pytest.raises(QATError, match="merge_and_unload"):
        peft.PeftModel.from_pretrained(load(tmp_path), learnt()[0])


def test_an_adapter_of_the_saved_model_itself_loads(prepare, tmp_path):
    prepare().save_pretrained(tmp_path / "saved")
    model = peft.get_peft_model(expanded(tmp_path / "saved"), peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(expanded(tmp_path / "saved"), tmp_path / "adapter")
    tiny.assert_same(tiny.logits(again), tiny.logits(model))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {"use_dora": True}), ("llama", {"init_lora_weights": "pissa"}), ("qwen3_moe", {})],
)
def test_one_that_cannot_go_on_is_refused_with_the_way_to_merge(architecture, options, learnt, prepare):
    with pytest.raises(QATError, match="merge_and_unload"):
        peft.PeftModel.from_pretrained(prepare(architecture), learnt(architecture, **options)[0])


def test_an_adapters_folder_is_no_model(learnt):
    with pytest.raises(QATError, match="merge_and_unload"):
        AutoModelForCausalLM.from_pretrained(learnt()[0], quantization_config=QATConfig())
    model = peft.AutoPeftModel.from_pretrained(learnt()[0], quantization_config=QATConfig(bits=8))
    assert tiny.kl(learnt()[1], model) < 0.003 and tiny.weights(model)
