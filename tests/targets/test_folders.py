"""The GPTQ and float exports."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, ViTConfig, ViTModel

from benchmarks.serving import saving
from hf_qat import QATConfig, calibrate
from hf_qat.errors import QATError
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.integrations.transformers.load import load_float
from hf_qat.serialization import reader
from hf_qat.targets.table import export
from tests import tiny
from tests.targets import models


def fields(words, bits):
    """Each row of int32 words, taken as one long little-endian number and cut into fields."""
    numbers = [int.from_bytes(row.tobytes(), "little") for row in words.contiguous().numpy()]
    shifts = range(0, words.shape[1] * 32, bits)
    return torch.tensor([[number >> shift & (1 << bits) - 1 for shift in shifts] for number in numbers])


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"group_size": 32}),
        ("llama", {"bits": 3}),
        ("llama", {"bits": 2, "symmetric": False}),
        ("llama-untied", {"bits": 8}),
        ("gpt2", {"group_size": 32, "embedding_bits": 8}),
    ],
)
def test_gptq_decodes_to_our_weights(save, tmp_path, architecture, settings):
    model, folder = save(architecture, **settings)
    export(folder, "gptq", tmp_path / "out")
    tensors = load_file(tmp_path / "out/model.safetensors")
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["sym"]) == ("gptq", settings.get("symmetric", True))
    for name, expected in tiny.weights(model).items():
        if any(part.isdecimal() for part in name.split(".")):
            qweight, qzeros, scales, g_idx = (
                tensors[f"{name}.{leaf}"] for leaf in ("qweight", "qzeros", "scales", "g_idx")
            )
            zeros = fields(qzeros, config["bits"]) + (config["checkpoint_format"] == "gptq")
            found = (fields(qweight.T, config["bits"]) - zeros[g_idx].T) * scales[g_idx].T.float()
            tiny.assert_same(found, expected)
        elif name != "lm_head":
            tiny.assert_same(tensors[f"{name}.weight"], expected)


def test_no_tensor_is_lost_without_a_word(tmp_path, caplog):
    for architecture, target in ("gemma3_vision", "gptq"), ("llama", "gguf"):
        original, folder = tiny.build(architecture), tmp_path / target
        saving.save_source(original, folder, lambda _: {"mtp.fc.weight": torch.ones(64, 128).bfloat16()})
        saving.prepare(original, folder, {"target": target}).save_pretrained(folder / "saved")
        export(folder / "saved", target, folder / "out")
    assert "lacks mtp.fc.weight" in caplog.text
    source, found = (load_file(tmp_path / "gptq" / name / "model.safetensors") for name in ("source", "out"))
    for name, tensor in source.items():
        if name.startswith("language_model.") and name.endswith("_proj.weight"):
            assert name.replace(".weight", ".qweight") in found
        else:
            tiny.assert_same(found[name], tensor)


@pytest.mark.parametrize("architecture", ["llama", "llama-untied", "gemma2", "gpt2", "opt", "bert"])
def test_float_is_a_stock_model_with_our_logits(save, tmp_path, architecture):
    model, folder = save(architecture, embedding_bits=8, symmetric=False)
    export(folder, "float", tmp_path / "out")
    plain = tiny.auto_class(architecture).from_pretrained(tmp_path / "out")
    assert not hasattr(plain.config, "quantization_config")
    torch.testing.assert_close(tiny.logits(plain), tiny.logits(model), rtol=0, atol=1e-5)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("a") == tiny.tokenizer().encode("a")


def test_float_holds_every_grid(save, tmp_path):
    model, folder = save("llama-untied", models.DEEP_AND_WIDE, **models.mixing(NAMED_GRIDS))
    export(folder, "float", tmp_path / "out")
    tensors = load_file(tmp_path / "out/model.safetensors")
    for name, weight in tiny.weights(model).items():
        tiny.assert_same(tensors[f"{name}.weight"], weight)


def test_float_is_fp32_from_any_source(prepare, tmp_path):
    tiny.disturb(prepare(dtype=torch.bfloat16)).save_pretrained(tmp_path / "saved")
    export(tmp_path / "saved", "float", tmp_path / "out")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tiny.assert_same(plain.state_dict(), load_float(str(tmp_path / "saved")).state_dict())


@pytest.mark.parametrize(
    ("architecture", "mode"), [("gpt2", "full"), ("gpt2", "lora"), ("llama-untied", "scales")]
)
def test_a_checkpoint_exports_as_its_finished_model(prepare, tmp_path, monkeypatch, architecture, mode):
    settings = {"bits": 3, "embedding_bits": 3, "symmetric": False, "train_mode": mode}
    model = prepare(architecture, **settings)
    calibrate(model, tiny.batches(1), reconstruction_passes=0)  # this makes a frozen base compact
    tiny.disturb(model).save_pretrained(checkpoint := tmp_path / "checkpoint-1")
    model.save_pretrained(tmp_path / "finished", max_shard_size="20KB")
    monkeypatch.setattr(reader, "PIECE_SIZE", 4096)  # cuts the tables into five
    expected = load_float(str(tmp_path / "finished")).state_dict()
    for folder in (checkpoint, tmp_path / "finished"):
        export(folder, "float", tmp_path / "out")
        tiny.assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), expected)


@pytest.mark.parametrize("name", ["saved", "checkpoint-1"])
def test_convolutions_go_to_float_only(tmp_path, name):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": 8, "patch_size": 4}
    ViTModel(ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).save_pretrained(tmp_path / "vit")
    model = ViTModel.from_pretrained(tmp_path / "vit", quantization_config=QATConfig(conv_bits=3))
    model.save_pretrained(tmp_path / name)
    export(tmp_path / name, "float", tmp_path / "out")
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(ViTModel.from_pretrained(tmp_path / "out")(images)[0], model.eval()(images)[0])
    for target in ("gguf", "gptq"):
        with pytest.raises(QATError, match="'float'"):
            export(tmp_path / name, target, tmp_path / target)
