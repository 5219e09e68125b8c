import copy

import pytest
import torch
from transformers import Trainer

from hf_qat import QuantizerPlugin, load_packed
from hf_qat.errors import QATError
from hf_qat.layers.head import HeadSplit
from tests import tiny
from tests.tiny import assert_same


def test_small_updates_reach_a_model_loaded_in_bf16(prepare, tmp_path):
    model = prepare(dtype=torch.bfloat16)
    layer = model.model.layers[0].mlp.up_proj
    before = layer.matrix.clone()
    arguments = tiny.arguments(tmp_path, learning_rate=1e-5, max_steps=100, bf16=True)
    Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(0)]).train()
    large = before.abs() > 0.05  # where bf16 would round an update of 1e-5 away
    assert (layer.matrix != before)[large].float().mean() > 0.95


def test_casting_the_model_keeps_its_codes(prepare):
    model = tiny.disturb(prepare(embedding_bits=4))
    before = tiny.weights(model)
    model.to(torch.bfloat16)
    assert_same(tiny.weights(model), before)
    assert model(tiny.tokens()).logits.dtype == torch.bfloat16


def test_a_copy_saves_its_own_weights(prepare, tmp_path):
    model = prepare()
    tiny.disturb(copy.deepcopy(model)).save_pretrained(tmp_path / "copy")
    model.save_pretrained(tmp_path / "original")
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 2


def test_resizing_a_quantized_embedding_is_refused(prepare):
    with pytest.raises(QATError, match="cannot be resized"):
        prepare(embedding_bits=4).resize_token_embeddings(300)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "opt"])
def test_the_split_head_gives_the_models_logits(architecture, prepare):
    model = prepare(architecture, embedding_bits=4)
    features, head = HeadSplit(model).run(model, {"input_ids": tiny.tokens()})
    assert features.shape[-1] < tiny.VOCABULARY
    torch.testing.assert_close(head.logits(features), tiny.logits(model))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_float_table_is_used_as_it_is_saved_after_every_change(is_frozen, autocast, prepare, tmp_path):
    model = prepare(dtype=torch.bfloat16)
    table = model.lm_head.weight.requires_grad_(not is_frozen)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        saved = load_packed(tmp_path, dtype=torch.float32)
        features = torch.randn(4, 64)
        with torch.autocast("cpu", torch.bfloat16, autocast):
            assert_same(model.lm_head(features), saved.lm_head(features))
            assert_same(*(each.model.embed_tokens(tiny.tokens()) for each in (model, saved)))
        with torch.no_grad():
            table.mul_(1.001)
