import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForImageClassification

from hf_qat import QATConfig, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.layers.trainable import trainable_layers
from tests import tiny

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
MODELS = {
    "resnet": (
        AutoModelForImageClassification,
        {"embedding_size": 8, "hidden_sizes": [32], "depths": [2]},
        (2, 3, 16, 16),
    ),
    "convnext": (
        AutoModelForImageClassification,
        {"hidden_sizes": [32], "depths": [1], "num_stages": 1},
        (2, 3, 16, 16),
    ),
    "mamba": (AutoModel, {**_ENCODER, "vocab_size": tiny.VOCABULARY, "state_size": 4}, None),
}


@pytest.fixture
def open_model(tmp_path):
    def load(kind, **settings):
        auto, fields, shape = MODELS[kind]
        torch.manual_seed(0)
        auto.from_config(AutoConfig.for_model(kind, **fields)).save_pretrained(tmp_path / "float")
        model = auto.from_pretrained(tmp_path / "float", quantization_config=QATConfig(**settings))
        return auto, model, torch.randn(shape) if shape else tiny.tokens()

    return load


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "settings", [{"conv_bits": 8}, {"conv_bits": 3, "symmetric": False, "train_mode": "lora"}]
)
def test_convolutions_train_and_are_saved_exactly(kind, settings, open_model, tmp_path):
    auto, model, inputs = open_model(kind, **settings)
    calibrate(model, [inputs])
    convolutions = [m for m in model.modules() if isinstance(m, torch.nn.Conv1d | torch.nn.Conv2d)]
    model(inputs)[0].square().sum().backward()
    for layer in convolutions:
        assert layer.scale_log_gain.shape == (layer.out_channels, 1) and layer.scale_log_gain.grad.any()
        assert max(len(channel.unique()) for channel in layer.weight) <= 2 ** settings["conv_bits"]

    expected = tiny.disturb(model)(inputs)[0]
    for name in ("out", "checkpoint-1"):
        model.save_pretrained(tmp_path / name)
        for loaded in (auto.from_pretrained(tmp_path / name), load_packed(tmp_path / name)):
            torch.testing.assert_close(loaded(inputs)[0], expected, atol=1e-5, rtol=1e-5)


def test_convolutions_are_quantized_only_on_request(open_model):
    with pytest.raises(QATError, match="conv_bits"):
        open_model("resnet")
    _, model, _ = open_model("convnext", overrides={"dwconv": {"bits": 8}})
    assert [name.rpartition(".")[2] for name in trainable_layers(model)] == ["dwconv", "pwconv1", "pwconv2"]
    assert "conv_bits" in model.hf_quantizer.manifest.left_in_float["convnext.embeddings.patch_embeddings"]
