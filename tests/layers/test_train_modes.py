import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.offloaded import load_teacher
from hf_qat.layers.trainable import trainable_layers
from hf_qat.serialization.source import Source
from tests import tiny
from tests.tiny import assert_same

FROZEN = pytest.mark.parametrize("mode", ["lora", "scales"])


def codes(model):
    return torch.cat([layer.quantized().codes.flatten() for layer in trainable_layers(model).values()])


@FROZEN
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_training_a_frozen_base_helps_and_saves_exactly(mode, architecture, prepare, tmp_path, device):
    original = tiny.build(architecture)
    model = prepare(architecture, train_mode=mode, bits=3, embedding_bits=4, symmetric=False).to(device)
    rounded, before = tiny.kl(original, model), codes(model)
    arguments = tiny.arguments(
        tmp_path,
        max_steps=24,
        per_device_train_batch_size=16,
        learning_rate=3e-4,
        use_cpu=device.type == "cpu",
    )
    QATTrainer(
        model, arguments, train_dataset=tiny.dataset(384, 32), callbacks=[QuantizerPlugin(0, 1e-2)]
    ).train()
    assert tiny.kl(original, model) < 0.9 * rounded
    assert torch.equal(codes(model), before) == (mode == "scales")

    model.save_pretrained(tmp_path)
    packed = load_packed(tmp_path, device_map=device)
    assert_same(tiny.weights(packed), tiny.weights(model))
    torch.testing.assert_close(tiny.logits(packed), tiny.logits(model), atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_frozen_base_calibrates_as_well_and_then_takes_a_byte(architecture, prepare):
    full, frozen = (prepare(architecture, train_mode=mode, embedding_bits=4) for mode in ("full", "lora"))
    for model in (full, frozen):
        calibrate(model, tiny.batches())
    assert tiny.kl(tiny.build(architecture), frozen) < 1.15 * tiny.kl(tiny.build(architecture), full)
    assert {layer.latent.dtype for layer in trainable_layers(frozen).values()} == {torch.int8}


@FROZEN
@pytest.mark.parametrize("calibration_tokens", [0, 256])
def test_checkpoints_resume_and_reopen(mode, calibration_tokens, prepare, tmp_path):
    def run(checkpoint, mode=mode):
        model = prepare("gpt2", train_mode=mode, embedding_bits=4)
        arguments = tiny.arguments(tmp_path, save_strategy="steps", save_steps=2)
        callbacks = [QuantizerPlugin(calibration_tokens)]
        Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=callbacks).train(checkpoint)
        return model

    unbroken = run(None)
    assert_same(run(str(tmp_path / "checkpoint-2")).state_dict(), unbroken.state_dict())
    for load in (AutoModelForCausalLM.from_pretrained, load_packed):
        assert_same(tiny.weights(load(tmp_path / "checkpoint-4")), tiny.weights(unbroken))
    with pytest.raises(QATError, match="train_mode"):
        run(str(tmp_path / "checkpoint-2"), "full")


def test_a_fresh_task_head_learns_and_float_tables_do_not(source):
    config = QATConfig(train_mode="lora", lora_rank=4)
    model = AutoModelForSequenceClassification.from_pretrained(source("bert"), quantization_config=config)
    assert model.classifier.weight.requires_grad
    assert not model.get_input_embeddings().weight.requires_grad
    assert model.bert.encoder.layer[0].attention.self.query.lora_a.shape == (4, 64)


@pytest.mark.parametrize("architecture", ["gemma", "gpt2"])
def test_a_narrow_teacher_is_the_float_model(architecture, source):
    narrow = load_teacher(Source.open(source(architecture)), "scales", torch.device("cpu"))
    assert {layer.latent.dtype for layer in trainable_layers(narrow).values()} == {torch.float16}
    assert abs(tiny.kl(tiny.build(architecture), narrow)) < 1e-5


@pytest.mark.parametrize("mode", ["full", "lora", "scales"])
def test_no_copy_of_a_weight_is_kept_for_the_backward_pass(mode, prepare):
    model, kept = prepare(train_mode=mode, group_size=32), []
    own = {parameter.data_ptr() for parameter in model.parameters()}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
        model.model(tiny.tokens(1, 4))
    assert max(tensor.numel() for tensor in kept if tensor.data_ptr() not in own) < 32 * 64


def test_a_narrow_float_layer_does_not_keep_its_inputs(source):
    teacher = load_teacher(Source.open(source()), "scales", torch.device("cpu"))
    layer = teacher.model.layers[0].mlp.up_proj
    inputs = torch.ones(4, layer.in_features, requires_grad=True) + 1
    outputs, watched = layer(inputs), weakref.ref(inputs)
    del inputs
    assert outputs.requires_grad and watched() is None


@pytest.mark.parametrize("architecture", ["llama-untied", "gpt2"])
@pytest.mark.parametrize("mode", ["full", "lora"])
def test_a_projection_has_the_gradients_of_a_plain_linear(architecture, mode, prepare):
    layer = [*trainable_layers(tiny.disturb(prepare(architecture, train_mode=mode))).values()][-1]
    inputs = torch.randn(2, 5, layer.matrix.shape[1], requires_grad=True)
    leaves = [inputs, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    plain = inputs @ (layer.weight if architecture == "gpt2" else layer.weight.T) + layer.bias
    ours, expected = (torch.autograd.grad(y.square().sum(), leaves) for y in (layer(inputs), plain))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
