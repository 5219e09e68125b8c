"""`activations="fp4"`: W4A4 on the two FP4 grids."""

import math
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.quantization import QuantizationScheme, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.quantization.utils.fp4_utils import cast_to_fp4
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, load_packed
from hf_qat.calibration.calibrate import observe
from hf_qat.errors import QATError
from hf_qat.grids.activations import FP4, fake_quantize_inputs, static_range, static_scale
from hf_qat.layers.experts import split_experts
from hf_qat.layers.trainable import trainable_layers
from tests import tiny
from tests.tiny import assert_same


def inputs():
    """In bf16, so that many lie halfway between two levels. Some blocks are zero, faint or huge."""
    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    values[0], values[1, :8] = 0, torch.tensor([6, 0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5])
    values[2:] *= torch.logspace(-6, 4, 62).unsqueeze(-1)
    return values.bfloat16().float()


def reopened(folder, **settings):
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = QATConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, config=config)


def activations(model):
    return {layer.scheme.activations for layer in trainable_layers(model).values()}


def test_nvfp4_inputs_are_those_of_compressed_tensors():
    values, scale = inputs(), static_scale(torch.tensor([100.0]), FP4)
    module = SimpleNamespace(quantization_status=QuantizationStatus.COMPRESSED, input_global_scale=1 / scale)
    theirs = forward_quantize(module, values, "input", PRESET_SCHEMES["NVFP4"]["input_activations"])
    ours = fake_quantize_inputs(values.requires_grad_(), scale, FP4)
    # It divides where vLLM's kernel multiplies by a reciprocal, which breaks a few ties the other way.
    assert (ours != theirs).float().mean() < 0.002
    assert ours.max() == 6 * 448 * scale >= 200
    assert_same(ours.bfloat16().float(), ours)
    assert_same(torch.autograd.grad(ours.sum(), values)[0], torch.ones_like(values))
    assert_same(static_scale(static_range(scale, FP4), FP4), scale)


def test_mxfp4_inputs_take_the_least_power_of_two_that_clips_nothing():
    for block in inputs().view(-1, 32):
        step = 2.0 ** math.ceil(math.log2(float(block.abs().max()) / 6 or 1))
        assert_same(fake_quantize_inputs(block, None, FP4), cast_to_fp4(block / step) * step)


@pytest.mark.parametrize(("grid", "mode"), [("nvfp4", "full"), ("nvfp4", "scales"), ("mxfp4", "lora")])
def test_what_is_trained_is_what_is_saved_and_resumed(grid, mode, prepare, tmp_path):
    def train(checkpoint=None):
        model = prepare(grid=grid, activations="fp4", train_mode=mode)
        arguments = tiny.arguments(tmp_path, max_steps=3, save_strategy="steps", save_steps=1)
        callbacks = [QuantizerPlugin(64, reconstruction_passes=0)]
        QATTrainer(model, arguments, train_dataset=tiny.dataset(), callbacks=callbacks).train(checkpoint)
        return model

    model = train()
    assert_same(train(str(tmp_path / "checkpoint-1")).state_dict(), model.state_dict())
    model.save_pretrained(tmp_path / "model")
    for folder in tmp_path / "model", tmp_path / "checkpoint-3":
        for loaded in load_packed(folder, dtype=torch.float32), reopened(folder, train_mode=mode):
            assert tiny.kl(model, loaded) < 1e-3

    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same({name: stock.get_submodule(name).weight for name in tiny.weights(model)}, tiny.weights(model))
    assert tiny.kl(model, stock) > 0.01, "Stock transformers rounds no inputs, as the card says."
    assert "does not round" in (tmp_path / "model/README.md").read_text()
    (group,) = AutoConfig.from_pretrained(tmp_path / "model").quantization_config["config_groups"].values()
    ours, preset = QuantizationScheme(**group), QuantizationScheme(targets=[], **PRESET_SCHEMES[grid.upper()])
    unread = {"observer", "zp_dtype"}
    for part in "weights", "input_activations":
        assert getattr(ours, part).model_dump(exclude=unread) == getattr(preset, part).model_dump(
            exclude=unread
        )


def test_fused_layers_and_experts_share_their_tensor_scales(tmp_path):
    original = tiny.build("mixtral", num_hidden_layers=1)
    original.model.layers[0].mlp.experts.gate_up_proj.data[1, :64] *= 100
    original.save_pretrained(tmp_path)
    config = QATConfig(grid="nvfp4", activations="fp4", target="vllm")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    observe(model, tiny.batches(1))
    model.save_pretrained(tmp_path / "saved")
    found = defaultdict(set)
    for key, scale in load_file(tmp_path / "saved/model.safetensors").items():
        if key.endswith("_global_scale"):
            fused = re.sub(r"\b([qkv]_proj|w[13])\b", "fused", key)
            found[re.sub(r"experts\.\d", "experts", fused) if "input" in key else fused].add(float(scale))
    assert len(found) == 2 * 2 + 2 + 4 * 2 and all(len(each) == 1 for each in found.values())
    assert tiny.kl(model, load_packed(tmp_path / "saved", dtype=torch.float32)) < 1e-3
    with pytest.raises(ValueError, match="load_packed only"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert "model = load_packed(name)" in (tmp_path / "saved/README.md").read_text()


@pytest.mark.parametrize("activations", [None, "fp4"])
def test_stock_transformers_reads_mxfp4_experts(activations, prepare, tmp_path):
    model = tiny.disturb(prepare("mixtral", grid="mxfp4", activations=activations))
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    split_experts(stock)
    weights = tiny.weights(model)
    assert_same({name: stock.get_submodule(name).weight.float() for name in weights}, weights)


def test_only_fp4_layers_round_their_inputs(prepare, tmp_path):
    model = prepare(grid="mxfp4", activations="fp4", overrides={"down_proj": {"bits": 8}})
    assert model.model.layers[0].mlp.down_proj.scheme.activations is None
    model.save_pretrained(tmp_path)
    assert tiny.kl(model, AutoModelForCausalLM.from_pretrained(tmp_path)) < 1e-3
    assert activations(reopened(tmp_path, grid="nvfp4")) == {FP4, None}
    assert activations(reopened(tmp_path, grid="int")) == {None}


@pytest.mark.parametrize("grid", ["int", "iq4_nl"])
def test_other_grids_are_refused(grid, prepare):
    with pytest.raises(QATError, match=f"not grid='{grid}': use grid='nvfp4' or grid='mxfp4'"):
        prepare(grid=grid, activations="fp4")
