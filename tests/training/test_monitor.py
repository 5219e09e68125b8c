import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer, ViTConfig, ViTModel

from hf_qat import QATConfig, QuantizerPlugin, calibrate
from hf_qat.layers.trainable import trainable_layers
from hf_qat.training import monitor
from hf_qat.training.monitor import Monitor, layer_errors
from tests import tiny

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def every_row(monkeypatch):
    monkeypatch.setattr(monitor, "_WEIGHTS_PER_LAYER", 1 << 20)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"embedding_bits": 8, "symmetric": False}),
        ("llama", {"train_mode": "lora", "bits": 3}),
        ("llama", {"train_mode": "scales"}),
    ],
)
def test_figures_match_the_layers_own_codes_and_weights(architecture, settings, prepare, every_row):
    model = prepare(architecture, **settings)
    if "train_mode" in settings:
        calibrate(model, tiny.batches(2), reconstruction_passes=0)
    layers = {name: layer for name, layer in trainable_layers(model).items() if name != "lm_head"}
    before, watcher = {name: layer.quantized().codes for name, layer in layers.items()}, Monitor(model)
    tiny.disturb(model)

    rows, errors = [], layer_errors(model)
    for name, layer in layers.items():
        saved, gain = layer.quantized(), layer.scale_log_gain.detach()
        size = saved.width // gain.shape[-1]
        latent = layer.float_weight() * gain.exp().repeat_interleave(size, -1)
        error = latent - saved.dequantize()
        assert errors[name] == pytest.approx(float(error.norm() / latent.norm()), rel=0.05)
        counts = saved.codes.unique(return_counts=True)[1]
        rows.append(
            {
                "qat/snr_db": 10 * math.log10(latent.square().sum() / error.square().sum()),
                "qat/code_use": torch.distributions.Categorical(counts).perplexity() / 2**layer.grid.bits,
                "qat/changed_share": (saved.codes != before[name]).float().mean(),
                "qat/scale_drift": gain.abs().mean().expm1(),
            }
        )
    figures = watcher.measure(steps=4)
    assert errors.keys() == layers.keys()
    for key in rows[0]:
        assert figures[key] == pytest.approx(sum(float(row[key]) for row in rows) / len(rows), rel=0.02), key
    assert figures["qat/flipping_share"] == pytest.approx(figures["qat/changed_share"] / 4)
    again = watcher.measure()
    assert (again["qat/flipping_share"], again["qat/changed_share"]) == (0, figures["qat/changed_share"])


def test_a_convolution_is_read_by_output_channel(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ViTModel(ViTConfig(**sizes, image_size=8, patch_size=4)).save_pretrained(tmp_path)
    model = ViTModel.from_pretrained(tmp_path, quantization_config=QATConfig(conv_bits=8))
    name = "embeddings.patch_embeddings.projection"
    latent = model.get_submodule(name).latent.detach()
    error = (model.get_submodule(name).weight.detach() - latent).norm() / latent.norm()
    assert layer_errors(model)[name] == pytest.approx(float(error), rel=0.01)


def test_clipped_weights_are_counted(prepare, every_row):
    model = prepare()
    assert Monitor(model).measure()["qat/clipped_share"] < 0.005  # a group's largest may be just outside
    for layer in trainable_layers(model).values():
        layer.matrix[:, ::16] = 9
    assert Monitor(model).measure()["qat/clipped_share"] == pytest.approx(1 / 16, abs=0.005)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda layer: layer.matrix.mul_(5), "moved beyond its grid"),
        (lambda layer: layer.matrix.neg_(), "flip in each step"),
        (lambda layer: layer.matrix.mul_(0.02), "share one code"),
        (lambda layer: layer.matrix.fill_(math.nan), "NaN or infinity"),
        (lambda layer: layer.scale_log_gain.detach().add_(1), "have drifted by 172%"),
    ],
)
def test_trouble_is_named_once_with_its_layer(damage, words, prepare, caplog):
    model = prepare()
    watcher = Monitor(model)
    watcher.measure()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    damage(model.get_submodule(DOWN))
    watcher.measure()
    watcher.measure()
    assert [DOWN in message for message in caplog.messages if words in message] == [True]


@pytest.mark.parametrize("bits", [2, 8])
def test_a_calibrated_model_is_no_trouble(bits, prepare, caplog):
    model = prepare("gpt2", bits=bits, embedding_bits=bits)
    calibrate(model, tiny.batches(2))
    caplog.clear()
    watcher = Monitor(model)
    for layer in trainable_layers(model).values():
        layer.matrix.add_(1e-3 * torch.randn_like(layer.matrix))
    assert (watcher.measure()["qat/flipping_share"] > 0.2) == (bits == 8)
    assert not caplog.messages


@pytest.mark.parametrize("mode", ["full", "scales"])
def test_codes_that_never_move_are_trouble_only_if_they_could(mode, prepare, caplog):
    Monitor(prepare(train_mode=mode)).measure(steps=500)
    assert ("raise the learning rate" in caplog.text) == (mode == "full")


def test_a_pipeline_stage_is_measured_on_the_layers_that_it_has(prepare):
    model = prepare()
    model.model.layers[0].to("meta")
    assert all(".layers.1." in name for name in layer_errors(model))
    assert Monitor(model).measure() == Monitor(model.model.layers[1]).measure() != {}
    assert Monitor(model.lm_head).measure() == {}


@pytest.mark.parametrize(("share", "steps"), [(0, [1, 6]), (1, [1, 2, 3, 4, 5, 6])])
def test_a_stock_trainer_hands_the_series_to_tensorboard(share, steps, prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_SHARE_OF_TIME", share)
    arguments = tiny.arguments(tmp_path, max_steps=6, logging_steps=1, report_to="tensorboard")
    trainer = Trainer(prepare(), arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(0)])
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.callback_handler.callbacks == callbacks

    logged = [entry for entry in trainer.state.log_history if "qat/snr_db" in entry]
    assert [entry["step"] for entry in logged] == steps and logged[-1]["qat/changed_share"] > 0
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    for key in ("snr_db", "clipped_share", "code_use", "flipping_share", "scale_drift"):
        series = {event.step: event.value for event in events.Scalars(f"train/qat/{key}")}
        assert series == pytest.approx({entry["step"]: entry[f"qat/{key}"] for entry in logged})
