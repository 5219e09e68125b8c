import pytest
import torch
from transformers import Trainer

from hf_qat import QuantizerPlugin
from hf_qat.errors import QATError
from hf_qat.layers.trainable import trainable_layers
from hf_qat.training.level_decay import decay_to_levels
from tests import tiny


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("gpt2", {"symmetric": False}), ("llama", {"grid": "iq4_nl"}), ("llama", {"embedding_bits": 4})],
)
@pytest.mark.parametrize("rate", [1e-5, 1e3])
def test_weights_move_towards_their_levels_and_keep_their_codes(architecture, settings, rate, prepare):
    model = prepare(architecture, **settings)
    layers = trainable_layers(model).values()
    before = {layer: (layer.matrix.clone(), layer.quantized_matrix()) for layer in layers}
    decay_to_levels(layers, torch.optim.SGD(model.parameters(), rate), 0.5)
    for layer, (latent, values) in before.items():
        steps = layer.grid.scales(layer.params).step.abs().repeat_interleave(layer.grid.group_size, 1)
        share = (8 * rate * 0.5 / (steps * layer.grid.levels.spacing)).clamp_max(1)
        torch.testing.assert_close(layer.matrix, latent + share * (values - latent), atol=1e-7, rtol=1e-6)
        assert torch.equal(layer.quantized_matrix(), values) and not torch.equal(layer.matrix, latent)


def train(model, folder, decay):
    arguments = tiny.arguments(folder, max_steps=8, learning_rate=1e-4, lr_scheduler_type="constant")
    plugin = QuantizerPlugin(calibration_tokens=0, level_decay=decay)
    Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[plugin]).train()
    layer = model.model.layers[0].mlp.up_proj
    return float((layer.matrix - layer.quantized_matrix()).abs().mean())


def test_the_plugin_decays_only_if_asked_and_able(prepare, tmp_path):
    assert train(prepare(), tmp_path, 20) < 0.7 * train(prepare(), tmp_path, 0)
    with pytest.raises(QATError, match='train_mode="full"'):
        train(prepare(train_mode="lora"), tmp_path, 4)
