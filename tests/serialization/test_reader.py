import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_qat import calibrate
from hf_qat.errors import QATError
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.weight_files import require_finite
from tests import tiny


@pytest.mark.parametrize("folder", ["model", "checkpoint-1"])
@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 3, "symmetric": False, "embedding_bits": 4},
        {"train_mode": "lora"},
        {"grid": "iq4_nl"},
        {"grid": "nvfp4"},
        {"grid": "nvfp4", "embedding_bits": 8},  # in our own layout
        {"bits": 8, "activations": "int8-static"},
    ],
)
def test_a_layer_is_read_whole_and_in_bands_as_it_was_trained(settings, folder, prepare, tmp_path):
    model = tiny.disturb(prepare(**settings))
    if "activations" in settings:
        calibrate(model, tiny.batches(1))
    model.save_pretrained(tmp_path / folder)
    saved = SavedModel(tmp_path / folder)
    assert saved.schemes == model.hf_quantizer.manifest.schemes
    for name in saved.schemes:
        trained = model.get_submodule(name).weight
        assert torch.equal(saved.quantized(name).dequantize(), trained)
        rows = slice((len(trained) - 1) // 32 * 32, len(trained))
        assert torch.equal(saved.quantized(name, rows).dequantize(), trained[rows])


@pytest.mark.parametrize(
    ("key", "tensor", "complaint"),
    [
        ("model.norm.weight", torch.ones(3), r"in the shape \[3\]"),
        ("model.norm.bias", torch.ones(3), "extra tensor model.norm.bias"),
        ("model.layers.0.mlp.up_proj.stray", torch.ones(3), "extra tensor .*stray"),
        ("model.layers.0.mlp.up_proj.packed.stray", torch.ones(3), "extra tensor .*stray"),
    ],
)
def test_files_that_differ_from_their_config_are_refused(key, tensor, complaint, prepare, tmp_path):
    prepare().save_pretrained(tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {key: tensor}, tmp_path / "model.safetensors")
    with pytest.raises(QATError, match=complaint):
        SavedModel(tmp_path)


@pytest.mark.parametrize(
    ("grid", "leaf", "value", "complaint"),
    [
        ("int", "weight_shape", 64, "the wrong shape"),
        ("iq4_nl", "weight_scale", torch.inf, "NaN or infinity"),
        ("nvfp4", "weight_global_scale", torch.nan, "NaN or infinity"),
        ("nvfp4", "weight_global_scale", 0, "a zero"),
    ],
)
def test_damaged_values_are_refused(grid, leaf, value, complaint, prepare, tmp_path):
    prepare(grid=grid).save_pretrained(tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    tensors[f"model.layers.0.mlp.up_proj.{leaf}"].fill_(value)
    save_file(tensors, tmp_path / "model.safetensors")
    saved = SavedModel(tmp_path)
    for rows in None, slice(0, 32):
        with pytest.raises(QATError, match=f"holds {complaint} in .*up_proj.{leaf}"):
            saved.quantized("model.layers.0.mlp.up_proj", rows)


def test_only_a_vector_may_hold_infinity_and_nothing_nan():
    masking = torch.tensor([0, -torch.inf])
    require_finite([("bias", masking), ("narrow", torch.ones(2, 2).to(torch.float8_e4m3fn))], "the model")
    for damaged in masking[None], masking * 0:
        with pytest.raises(QATError, match="weight of the model holds NaN or infinity"):
            require_finite([("weight", damaged)], "the model")
