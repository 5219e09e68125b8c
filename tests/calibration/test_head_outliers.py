import pytest
import torch

from hf_qat import QATConfig, calibrate
from hf_qat.integrations.transformers.load import load_trainable
from tests import tiny


@pytest.mark.parametrize(
    ("spread", "grid", "silenced"), [(0.002, "q8_0", [3, 40]), (0.1, "q8_0", []), (0.002, "int", [])]
)
def test_outliers_are_silenced_if_they_only_shift_the_logits(tmp_path, spread, grid, silenced):
    original, outliers = tiny.build("gpt2", num_hidden_layers=1), [3, 40]
    norm, weight = original.transformer.ln_f, original.lm_head.weight
    with torch.no_grad():  # a part of their columns is one that another channel's bias can stand in for
        norm.weight[outliers], norm.bias[outliers] = 400 * spread, 200
        weight[:, outliers] = 0.2 + 0.02 * weight[:, [4, 41]] + (spread - 0.002) * torch.randn(len(weight), 2)
    original.save_pretrained(tmp_path)
    config = QATConfig(embedding_bits=8, modules_to_not_convert=["h"], overrides={"wte": {"grid": grid}})
    model = load_trainable(str(tmp_path), config)
    calibrate(model, tiny.batches(1), steps=[])
    assert model.transformer.ln_f.weight.eq(0).nonzero().flatten().tolist() == silenced
    if silenced:
        assert tiny.kl(original, model) < 0.005
        model.transformer.ln_f.bias.data = norm.bias.data.index_fill(0, torch.tensor(outliers), 0)
        assert tiny.kl(original, model) > 0.05
