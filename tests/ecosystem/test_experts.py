"""Mixtures of experts, against the stock fused modules."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.layers.experts import expert_parts, find_experts, fuse_experts, split_experts
from hf_qat.layers.packed import PackedLayer
from tests import tiny


def method(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]["quant_method"]


@pytest.mark.parametrize("architecture", tiny.MIXTURES)
def test_splitting_keeps_the_function_and_fusing_the_tensors(architecture):
    stock, model = tiny.build(architecture), tiny.build(architecture)
    split_experts(model)
    assert find_experts(model)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(stock))
    fuse_experts(model)
    tiny.assert_same(dict(model.state_dict()), dict(stock.state_dict()))


@pytest.mark.parametrize("architecture", tiny.MIXTURES)
def test_experts_are_calibrated_trained_and_saved(architecture, prepare, tmp_path):
    original, model = tiny.build(architecture), prepare(architecture)
    rounded = tiny.kl(original, model)
    calibrate(model, tiny.batches(4))
    assert tiny.kl(original, model) < 0.8 * rounded
    Trainer(model, tiny.arguments(tmp_path, max_steps=2), train_dataset=tiny.dataset()).train()
    model.save_pretrained(tmp_path / "out")

    assert method(tmp_path / "out") == (
        "hf_qat_packed" if architecture == "gpt_oss" else "compressed-tensors"
    )
    expanded, packed = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), load_packed(tmp_path / "out")
    assert not find_experts(expanded)
    torch.testing.assert_close(tiny.logits(expanded), tiny.logits(model), atol=1e-4, rtol=0)
    torch.testing.assert_close(tiny.logits(packed), tiny.logits(model), atol=1e-4, rtol=0)
    tiny.assert_same(tiny.weights(packed), tiny.weights(model))
    linears = [part for part in expert_parts(packed) if isinstance(part, torch.nn.Linear)]
    assert linears and all(isinstance(layer, PackedLayer) for layer in linears)
    reasons = model.hf_quantizer.manifest.left_in_float
    assert {reasons[name] for name in reasons if "mlp" in name} == {"router of experts"}


@pytest.mark.parametrize(
    ("settings", "is_stock"),
    [
        ({"bits": 8}, True),
        ({"embedding_bits": 4}, True),
        ({"overrides": {"shared_experts": {"bits": 8}, "self_attn": {"bits": 8}}}, True),
        ({"symmetric": False}, False),
        ({"overrides": {"experts.1": {"bits": 8}}}, False),
        ({"modules_to_not_convert": ["experts"]}, False),
        ({"train_mode": "lora", "lora_rank": 2}, True),
    ],
)
def test_the_stock_layout_is_used_only_where_it_is_exact(settings, is_stock, prepare, tmp_path):
    model = tiny.disturb(prepare("deepseek_v3", **settings))
    model.save_pretrained(tmp_path)
    assert (method(tmp_path) == "compressed-tensors") == is_stock
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-4, rtol=0)


def test_fused_and_separate_files_give_one_model(prepare, tmp_path):
    tiny.build("mixtral").save_pretrained(tmp_path, save_original_format=False)
    fused = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QATConfig(train_mode="scales"))
    tiny.assert_same(dict(fused.state_dict()), dict(prepare("mixtral", train_mode="scales").state_dict()))


def test_the_size_follows_the_bit_width(source, tmp_path):
    folder = source("qwen3_moe", torch.bfloat16, hidden_size=128, moe_intermediate_size=128, head_dim=32)
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig()).save_pretrained(tmp_path)
    parameters = AutoModelForCausalLM.from_pretrained(folder).named_parameters()
    predicted = sum(each.numel() * (4 if "_proj" in name else 16) / 8 for name, each in parameters)
    assert (tmp_path / "model.safetensors").stat().st_size < 1.1 * predicted


def test_an_unused_expert_is_reported_and_gets_a_sound_grid_and_gradients(prepare, caplog):
    original, model = tiny.build("deepseek_v3"), prepare("deepseek_v3")
    block = model.model.layers[1].mlp
    block.gate.e_score_correction_bias[3] = -100
    inputs = []
    with block.register_forward_pre_hook(lambda module, args: inputs.append(args[0].flatten(0, 1))):
        tiny.logits(model, tiny.tokens(16, 32))

    def error():
        route = inputs[0], torch.full((len(inputs[0]), 1), 3), torch.ones(len(inputs[0]), 1)
        return (block.experts(*route) - original.model.layers[1].mlp.experts(*route)).norm()

    rounded = error()
    calibrate(model, tiny.batches(4))
    assert "model.layers.1.mlp.experts.3: 0" in caplog.text
    assert error() < rounded
    model(tiny.tokens(), labels=tiny.tokens()).loss.backward()
    learned = [each for each in block.experts.experts[3].parameters() if each.requires_grad]
    assert learned and all(each.grad is not None and not each.grad.any() for each in learned)


@pytest.mark.parametrize("kind", [Trainer, QATTrainer])
def test_the_balancing_loss_applies(kind, source, tmp_path):
    losses = []
    for share in (0.0, 1.0):
        model = AutoModelForCausalLM.from_pretrained(
            source("mixtral"),
            quantization_config=QATConfig(),
            output_router_logits=True,
            router_aux_loss_coef=share,
        )
        trainer = kind(model, tiny.arguments(tmp_path), train_dataset=tiny.dataset())
        losses.append(trainer.compute_loss(model, {"input_ids": tiny.tokens(), "labels": tiny.tokens()}))
    balance = model(tiny.tokens()).aux_loss
    torch.testing.assert_close(losses[1] - losses[0], balance)


def test_a_mixture_resumes_and_reopens(prepare, tmp_path):
    def run(**options):
        model = prepare("gpt_oss")
        arguments = tiny.arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1)
        Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(64)]).train(
            **options
        )
        return tiny.weights(model)

    expected = run()
    tiny.assert_same(run(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected)
    config = AutoConfig.from_pretrained(tmp_path / "checkpoint-2")
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2", config=config)
    tiny.assert_same(tiny.weights(reopened), expected)


def test_a_target_without_experts_is_refused_at_load(prepare):
    with pytest.raises(QATError, match="experts"):
        prepare("qwen3_moe", target="gptq")


@pytest.mark.parametrize(("architecture", "mode"), [("gpt_oss", "full"), ("mixtral", "lora")])
def test_the_recipe_takes_a_mixture(architecture, mode, source, tmp_path):
    flags = {"model_name_or_path": source(architecture, num_hidden_layers=1), "output_dir": tmp_path / "out"}
    flags |= {"train_tokens": 1024, "max_length": 32, "train_mode": mode}
    main(["train", *(f"--{name}={value}" for name, value in flags.items())])
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    kl = {result["stage"]: result["scores"]["kl"] for result in record["results"]}
    assert kl[record["kept"]] < 0.9 * kl["round-to-nearest"]
    assert find_experts(load_packed(tmp_path / "out"))


def test_a_bf16_file_runs_in_the_stock_eager_experts(prepare, tmp_path):
    model = prepare("qwen3_moe", torch.bfloat16)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert tiny.kl(model, loaded) < 2e-3
