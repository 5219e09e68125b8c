import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_qat import QATConfig, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.serialization.manifest import FORMAT_VERSION
from tests import tiny
from tests.tiny import assert_same


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "use 2, 3, 4, 5, 6 or 8"),
        ({"bits": True}, "use 2, 3, 4, 5, 6 or 8"),
        ({"signed_scales": 1}, "use 'auto', true or false"),
        ({"signed_scales": True, "symmetric": False}, "drop one"),
        ({"signed_scales": True, "grid": "nvfp4"}, "contradicts grid='nvfp4'.* positive scales"),
        ({"signed_scales": False, "grid": "iq4_nl"}, "contradicts grid='iq4_nl'.* signed scales"),
        ({"embedding_bits": 16}, "embedding_bits=16"),
        ({"group_size": 0}, "group_size=0"),
        ({"group_size": "large"}, "group_size='large'"),
        ({"symmetric": "no"}, "true or false"),
        ({"modules_to_not_convert": "lm_head"}, "not a list"),
        ({"overrides": {"mlp": 8}}, "cannot work"),
        ({"overrides": {"mlp": {"bit": 8}}}, "not a setting"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(QATError, match=message):
        QATConfig(**settings)


def reopen(folder, **settings):
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = QATConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, config=config)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("name", ["out", "checkpoint-3"])
@pytest.mark.parametrize("settings", [{}, {"embedding_bits": 4, "symmetric": False}])
def test_our_models_reopen_unchanged_under_the_same_scheme(architecture, name, settings, prepare, tmp_path):
    model = tiny.disturb(prepare(architecture, **settings))
    model.save_pretrained(tmp_path / name)
    for loaded in (reopen(tmp_path / name, **settings), load_packed(tmp_path / name)):
        assert_same(tiny.weights(loaded), tiny.weights(model))
        torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-5, rtol=0)


def test_our_models_reopen_under_a_new_scheme_and_remember_their_ancestor(prepare, source, tmp_path):
    prepare(bits=8, embedding_bits=8).save_pretrained(tmp_path)
    model = reopen(tmp_path, bits=4)
    assert model.hf_quantizer.manifest.base_model == Path(source("llama", torch.float32)).name
    assert tiny.kl(tiny.build("llama"), model) < 1.3 * tiny.kl(tiny.build("llama"), prepare())


def test_a_checkpoint_opens_with_plain_from_pretrained(prepare, tmp_path):
    model = tiny.disturb(prepare(embedding_bits=4))
    model.save_pretrained(tmp_path / "checkpoint-1")
    assert_same(
        AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1").state_dict(), model.state_dict()
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_body_loads_without_its_head(architecture, prepare, tmp_path):
    model = tiny.disturb(prepare(architecture))
    model.save_pretrained(tmp_path)
    expected = model.base_model(tiny.tokens()).last_hidden_state
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(tiny.tokens()).last_hidden_state, expected)


def test_a_newer_format_and_a_float_model_are_refused(prepare, source, tmp_path):
    with pytest.raises(QATError, match="is a float model"):
        load_packed(source())
    prepare().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["hf_qat"]["format_version"] = FORMAT_VERSION + 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(QATError, match="upgrade"):
        load_packed(tmp_path)


def test_offloading_is_refused(source, tmp_path):
    with pytest.raises(QATError, match="offloaded"):
        AutoModelForCausalLM.from_pretrained(
            source(), quantization_config=QATConfig(), device_map={"": "disk"}, offload_folder=tmp_path
        )


def test_calibration_keeps_the_blocks_whose_scheme_is_unchanged(prepare, tmp_path):
    trained = tiny.disturb(prepare())
    trained.save_pretrained(tmp_path)
    model = reopen(tmp_path, embedding_bits=4, overrides={"layers.1.mlp": {"bits": 3}})
    rounded = tiny.kl(trained, model)
    calibrate(model, tiny.batches(8, 8))
    assert_same(tiny.weights(model.model.layers[0]), tiny.weights(trained.model.layers[0]))
    assert tiny.kl(trained, model) < rounded


@pytest.mark.parametrize("architecture", ["llama-untied", "mixtral"])
def test_a_packed_checkpoint_of_a_16_bit_model_gives_the_logits_of_training(architecture, prepare, tmp_path):
    model = tiny.disturb(prepare(architecture, torch.bfloat16))
    model.save_pretrained(tmp_path / "checkpoint-1")
    packed = load_packed(tmp_path / "checkpoint-1", dtype=torch.float32)
    torch.testing.assert_close(tiny.logits(packed), tiny.logits(model), atol=1e-4, rtol=0)
