import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.calibration.calibrate import observe
from hf_qat.errors import QATError
from hf_qat.grids.activations import fake_quantize_inputs
from hf_qat.grids.observers import OBSERVERS, histogram_of, next_range
from hf_qat.layers.trainable import trainable_layers
from tests import tiny

KINDS = ["int8", "int8-static"]


def ranges(model):
    return torch.cat([layer.input_range for layer in trainable_layers(model).values()])


def test_values_and_gradients_are_those_of_torch():
    inputs = torch.randn(50, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours = fake_quantize_inputs(inputs, torch.tensor([2.0**-6]))
    theirs = torch.fake_quantize_per_tensor_affine(inputs, 2.0**-6, 0, -128, 127)
    tiny.assert_same(ours, theirs)
    tiny.assert_same(*(torch.autograd.grad(each.sum(), inputs) for each in (ours, theirs)))


def test_a_tokens_peak_is_127_steps_as_in_vllm(prepare):
    layer = prepare(bits=8, activations="int8").model.layers[0].mlp.up_proj
    steps = torch.tensor([[-127, 126.6, 100.4, 2.5, 3.5], [0, 0, 0, 0, 0]])
    codes = torch.tensor([[-127, 127, 100, 2, 4], [0, 0, 0, 0, 0]])
    tiny.assert_same(layer.quantize_inputs(steps / 8), codes / 8)


def test_each_observer_finds_its_own_range():
    values = -torch.linspace(1e-7, 1, 1_000_000).log()
    seen = histogram_of(values)
    found = {observer: next_range(observer, 0, seen, seen) for observer in OBSERVERS}
    tried = torch.linspace(5, 16, 45)
    errors = [(fake_quantize_inputs(values, each / 127.5) - values).square().sum() for each in tried]
    assert found["min-max"] == found["moving-average"] == pytest.approx(float(values.max()), rel=0.07)
    assert found["percentile"] == pytest.approx(float(values.quantile(0.9999)), rel=0.07)
    assert found["mse"] == pytest.approx(float(tried[torch.stack(errors).argmin()]), rel=0.1)
    assert next_range("moving-average", 100, seen, seen) == pytest.approx(90 + found["min-max"] / 10)


@pytest.mark.parametrize("activations", KINDS)
@pytest.mark.parametrize(("architecture", "bits"), [("llama-untied", 8), ("gpt2", 8), ("llama", 4)])
def test_every_loader_rounds_as_training_did(activations, architecture, bits, prepare, tmp_path, monkeypatch):
    model = prepare(architecture, bits=bits, activations=activations)
    observe(model, tiny.batches(2))
    model.save_pretrained(tmp_path)
    calls, int_mm = [], torch._int_mm
    monkeypatch.setattr(torch, "_int_mm", lambda *operands: calls.append(1) or int_mm(*operands))
    without = tiny.kl(prepare(architecture, bits=bits), model)
    assert tiny.kl(model, load_packed(tmp_path)) < 0.2 * without
    # The compressed-tensors package makes a token's peak 127.5 steps: its noise is as large, and not ours.
    rounds_otherwise = (architecture, activations) == ("llama-untied", "int8")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert tiny.kl(model, stock) < (2 if rounds_otherwise else 0.2) * without
    assert bool(calls) == (bits == 8)
    if architecture == "llama-untied":
        config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
        assert (config["quant_method"], config["format"]) == ("compressed-tensors", "int-quantized")
        assert (
            load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == torch.int8
        )


@pytest.mark.parametrize("activations", KINDS)
def test_calibration_smooths_outlying_channels(activations, tmp_path):
    original = tiny.build("llama")
    with torch.no_grad():
        for block in original.model.layers:
            block.post_attention_layernorm.weight[3] *= 40
            for layer in (block.mlp.up_proj, block.mlp.gate_proj):
                layer.weight[:, 3] /= 40
    original.save_pretrained(tmp_path)
    config = QATConfig(bits=8, activations=activations)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    observe(model, tiny.batches())
    before = tiny.kl(original, model)
    calibrate(model, tiny.batches())
    assert tiny.kl(original, model) < 0.3 * before


def test_ranges_follow_the_schedule_and_never_move_in_evaluation(prepare, tmp_path):
    model, steps = prepare(bits=8, activations="int8-static", observer="moving-average"), []
    layer = model.model.layers[0].mlp.up_proj

    class Watch(TrainerCallback):
        def on_step_begin(self, *args, **context):
            steps.append((layer.rounds_inputs, ranges(model)))

    plugin = QuantizerPlugin(256, fake_quant_start=2, observer_freeze=0.5)
    arguments = tiny.arguments(tmp_path, max_steps=6)
    trainer = Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[plugin, Watch()])
    trainer.train()
    trainer.evaluate(tiny.dataset(seed=9))
    assert [rounds for rounds, _ in steps] == [False, False, True, True, True, True]
    assert [torch.equal(each, ranges(model)) for _, each in steps] == [False] * 3 + [True] * 3


def test_observers_resume_and_reopen_exactly(prepare, tmp_path):
    def train(**options):
        model = prepare(bits=8, activations="int8-static", observer="percentile")
        arguments = tiny.arguments(tmp_path, max_steps=6, save_strategy="steps", save_steps=2)
        QATTrainer(model, arguments, train_dataset=tiny.dataset()).train(**options)
        return model

    unbroken = train()
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    for other in (reopened, train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))):
        tiny.assert_same(other.state_dict(), unbroken.state_dict())


def test_static_activations_without_ranges_name_the_plugin(prepare, tmp_path):
    model = prepare(bits=8, activations="int8-static")
    for attempt in (lambda: tiny.logits(model), lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(QATError, match="QuantizerPlugin"):
            attempt()
