"""A user's LoraConfig, against PEFT on the float model and against the saved files."""

import copy
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.errors import QATError
from tests import tiny

peft = pytest.importorskip("peft")


def adapted(model, **changes):
    torch.manual_seed(3)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **changes}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def trainer(model, folder, kind=Trainer, **changes):
    arguments = tiny.arguments(folder, learning_rate=1e-2, max_steps=3, **changes)
    data = {"train_dataset": tiny.dataset(), "eval_dataset": tiny.dataset(4)}
    return kind(model, arguments, callbacks=[QuantizerPlugin(64, reconstruction_passes=0)], **data)


def codes(model):
    weights = tiny.weights(model).items()
    return {name.removeprefix("base_model.model.").removesuffix(".base_layer"): w for name, w in weights}


@pytest.mark.parametrize(
    ("architecture", "settings", "kind"),
    [
        ("llama", {"embedding_bits": 4}, Trainer),
        ("llama", {"train_mode": "scales"}, QATTrainer),
        ("gpt2", {"symmetric": False}, Trainer),
        ("qwen3_moe", {}, Trainer),
    ],
)
def test_the_saved_and_the_merged_model_are_the_trained_one(architecture, settings, kind, prepare, tmp_path):
    model = adapted(prepare(architecture, **settings), task_type="CAUSAL_LM")
    run = trainer(model, tmp_path, kind, gradient_accumulation_steps=2)
    run.train()
    run.save_model(tmp_path / "saved")
    trained, logits = codes(model), tiny.logits(model)
    with model.disable_adapter():
        bases = codes(model)
    moved = [name for name in trained if not torch.equal(bases[name], trained[name])]
    assert len(moved) == sum("embed" not in name and "lm_head" not in name for name in trained)

    model.merge_adapter()
    model.unmerge_adapter()
    merged = model.merge_and_unload()
    torch.testing.assert_close(tiny.logits(merged), logits, atol=1e-5, rtol=0)
    merged.save_pretrained(tmp_path / "merged")
    for name in ("saved", "merged"):
        tiny.assert_same(tiny.weights(load_packed(tmp_path / name)), trained)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(tiny.logits(loaded), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("grid", tiny.SOME_GRIDS)
@pytest.mark.parametrize("train_mode", ["full", "scales"])
def test_on_every_grid_an_adapter_is_restored_and_merged_exactly(grid, train_mode, load_wide, tmp_path):
    load = partial(load_wide, grid=grid, train_mode=train_mode, modules_to_not_convert=["self_attn"])
    floats = adapted(load_wide(), target_modules=["up_proj"], init_lora_weights=False)
    floats.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
    name, expected = (
        "model.layers.0.mlp.up_proj",
        floats.merge_and_unload().model.layers[0].mlp.up_proj.weight,
    )
    assert (codes(model)[name] - expected).norm() < 0.12 * expected.norm()

    calibrate(model, tiny.batches(1), reconstruction_passes=0)
    trained = codes(model)
    for folder in ("checkpoint-1", "saved"):
        model.save_pretrained(tmp_path / folder)
    tiny.assert_same(codes(peft.PeftModel.from_pretrained(load(), tmp_path / "checkpoint-1")), trained)
    tiny.assert_same(tiny.weights(load_packed(tmp_path / "saved")), trained)
    tiny.assert_same(codes(model.merge_and_unload()), trained)


def test_we_notice_each_layer_that_peft_builds(prepare):
    """It fails when PEFT changes how its layers and its model take hold of ours."""
    model = adapted(prepare(), target_modules=["q_proj"])
    wrappers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.Linear)]
    assert len(wrappers) == 2 and all(each.base_layer.adapter is each for each in wrappers)
    assert {"save_pretrained", "load_adapter", "add_adapter", "push_to_hub"} <= vars(model).keys()
    assert type(adapted(tiny.build("llama")).model.model.layers[0].mlp.up_proj) is peft.tuners.lora.Linear
    model.disable_adapter_layers()
    assert all(each._disable_adapters for each in wrappers)


def test_the_update_is_the_one_that_peft_computes(prepare):
    options = {"init_lora_weights": False, "use_rslora": True, "rank_pattern": {"q_proj": 2}}
    original, ours = adapted(tiny.build("llama"), **options), adapted(prepare(bits=8), **options)
    layer = ours.base_model.model.model.layers[0].self_attn.q_proj.base_layer
    expected = original.merge_and_unload().model.layers[0].self_attn.q_proj.weight
    torch.testing.assert_close(layer.float_weight(), expected, atol=0.01, rtol=0)
    assert (layer.matrix - expected).abs().max() > 0.3


def test_checkpoints_bring_their_base(prepare, tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    unbroken = adapted(prepare(), task_type="CAUSAL_LM")
    trainer(unbroken, tmp_path, **options).train()
    resumed = adapted(prepare(), task_type="CAUSAL_LM")
    trainer(resumed, tmp_path / "again", **options).train(str(tmp_path / "checkpoint-1"))
    tiny.assert_same(codes(resumed), codes(unbroken))
    reopened = peft.PeftModel.from_pretrained(prepare(), tmp_path / "checkpoint-3")
    tiny.assert_same(codes(reopened), codes(unbroken))

    with pytest.raises((OSError, ValueError, TypeError)):
        AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    (tmp_path / "checkpoint-1" / "model.safetensors").unlink()
    with pytest.raises(QATError, match="base of its adapter"):
        trainer(adapted(prepare()), tmp_path / "again").train(str(tmp_path / "checkpoint-1"))


def test_a_checkpoint_of_the_first_version_has_adapters_that_need_no_scaling(prepare):
    model = prepare(bits=3)
    calibrate(model, tiny.batches(2), reconstruction_passes=0)
    older = copy.deepcopy(model)
    for module in older.modules():
        vars(module).pop("channel_scales", None)
    older, model = tiny.disturb(adapted(older)), adapted(model)
    model.load_state_dict(
        {key: each for key, each in older.state_dict().items() if "channel_scales" not in key}
    )
    tiny.assert_same(codes(model), codes(older))


def test_a_head_that_peft_trains_in_full_is_saved(source, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(
        source("bert"), quantization_config=QATConfig()
    )
    model = tiny.disturb(adapted(model, task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(tiny.logits(load_packed(tmp_path)), tiny.logits(model), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(use_dora=True),
        peft.LoraConfig(init_lora_weights="pissa"),
        peft.IA3Config(),
        peft.AdaLoraConfig(total_step=10),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_inexact_methods_are_refused(config, prepare):
    with pytest.raises(QATError, match='train_mode="lora"'):
        peft.get_peft_model(prepare(), config)


@pytest.mark.parametrize(
    ("architecture", "settings", "options", "message"),
    [
        ("llama", {"train_mode": "lora"}, {}, "of its own"),
        ("llama", {}, {"r": 300}, "rank 300"),
        ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}, "modules_to_not_convert"),
        ("llama", {"embedding_bits": 4}, {"target_modules": ["lm_head"]}, "shares its grid"),
        ("gpt_oss", {}, {"target_parameters": ["mlp.experts.down_proj"]}, "each expert has Linear"),
    ],
)
def test_other_conflicts_are_named(architecture, settings, options, message, prepare):
    with pytest.raises(QATError, match=message):
        adapted(prepare(architecture, **settings), **options)


def test_dropout_is_the_one_that_peft_applies(prepare):
    results = []
    for model in (tiny.build("llama"), prepare(bits=8)):
        model = adapted(model, lora_dropout=0.5, init_lora_weights=False, lora_alpha=2)
        calm = tiny.logits(model)
        torch.manual_seed(0)
        outputs = model.train()(input_ids=tiny.tokens(), labels=tiny.tokens())
        outputs.loss.backward()
        gradients = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
        results.append((outputs.logits.detach() - calm, gradients))
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
        {"trainable_token_indices": [3, 5]},
    ],
)
def test_tables_that_an_adapter_changes_are_saved_for_any_reader(options, prepare, tmp_path):
    model = tiny.disturb(adapted(prepare(), **options))
    model.save_pretrained(tmp_path)
    loaded = load_packed(tmp_path)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-4, rtol=0)
    are_tied = torch.equal(loaded.lm_head.weight, loaded.model.embed_tokens.weight)
    assert loaded.config.tie_word_embeddings == are_tied and model.config.tie_word_embeddings


def test_a_checkpoint_of_a_named_adapter_brings_its_base(prepare, source, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = peft.get_peft_model(prepare(), config, adapter_name="mine")
    trainer(model, tmp_path, save_strategy="epoch").train()
    folder = tmp_path / "checkpoint-3" / "mine"
    assert not any(source().encode() in file.read_bytes() for file in folder.parent.rglob("*.*"))
    tiny.assert_same(codes(peft.PeftModel.from_pretrained(prepare(), folder)), codes(model))
    with pytest.raises(QATError, match="another calibration"):
        adapted(prepare()).load_adapter(folder, "second")
