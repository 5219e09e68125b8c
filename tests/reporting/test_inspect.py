"""`hf-qat inspect --reference`, on calibrated models, whose channels are scaled against the float ones."""

import copy
import json
import shlex
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_qat import QATConfig, calibrate, load_packed
from hf_qat.calibration.channel_scaling import scale_channels
from hf_qat.calibration.layerwise import gptq
from hf_qat.calibration.scale_recovery import recover_factors
from hf_qat.calibration.sensitivity import rank_saved_layers
from hf_qat.cli import main
from hf_qat.layers.channel_scales import channel_scales
from hf_qat.layers.trainable import trainable_layers
from tests import tiny

ROWS = tiny.tokens(8, 32, seed=3)
DAMAGE = {
    "scaled": lambda layer: layer.scale_log_gain.add_(0.7),
    "shrunk": lambda layer: layer.scale_log_gain.sub_(1.5),
    "rows scaled": lambda layer: layer.scale_log_gain.add_(0.7 * torch.randn(len(layer.matrix), 1)),
    "columns zeroed": lambda layer: layer.matrix[:, ::2].zero_(),
    "noise": lambda layer: layer.matrix.add_(layer.matrix.std() * torch.randn_like(layer.matrix)),
    "negated": lambda layer: layer.matrix.neg_(),
}


@cache
def uneven(architecture):
    """Channels of very different sizes make channel scaling use large factors."""
    model = tiny.build(architecture)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight") and architecture != "gemma":
                parameter.mul_((0.7 * torch.randn_like(parameter)).exp())
    return model


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    @cache
    def make(architecture, corrects=True, bits=4):
        folder = tmp_path_factory.mktemp("float")
        uneven(architecture).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        config = QATConfig(
            bits=bits,
            embedding_bits=8,
            overrides={"embed_tokens" if "gpt" not in architecture else "wte": {"bits": 8}},
        )
        model = tiny.auto_class(architecture).from_pretrained(folder, quantization_config=config)
        steps = [scale_channels, partial(gptq, input_error_correction=corrects)]
        calibrate(model, tiny.batches(4), steps=steps)
        return model

    return make


def kl_by_layer(model, architecture):
    return rank_saved_layers(uneven(architecture), model, ROWS, model.hf_quantizer.manifest.tied_to).kl


@pytest.mark.parametrize(("architecture", "sources"), [("llama", 9), ("gpt2", 7), ("gemma", 9), ("opt", 10)])
def test_scaled_channels_are_found_and_add_no_kl(architecture, sources, calibrated):
    model, original = calibrated(architecture), uneven(architecture)
    factors = recover_factors(original, model, ROWS[0]).outputs
    assert len(factors) == sources and max(each.abs().log().abs().max() for each in factors.values()) > 0.1
    # The layers' KLs add up to the whole only where later layers do not make up for earlier ones.
    model = calibrated(architecture, corrects=False)
    assert 0.5 < sum(kl_by_layer(model, architecture).values()) / tiny.kl(original, model, ROWS) < 2.5


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma", "opt"])
def test_negated_channels_add_no_kl(architecture, calibrated):
    original, model = uneven(architecture), calibrated(architecture, corrects=False, bits=3)
    found, layers = recover_factors(original, model, ROWS[0]).outputs, trainable_layers(model)
    applied = {name: channel_scales(layers[name]).rows for name in found if name in layers}
    assert min(each.min() for each in applied.values()) < 0
    assert all(torch.equal(found[name].sign(), each.sign()) for name, each in applied.items())
    # The estimate is of second order, and overshoots where attention saturates.
    assert 0.7 < sum(kl_by_layer(model, architecture).values()) / tiny.kl(original, model, ROWS) < 2.5


def test_sensitivity_is_the_kl_of_a_model_with_that_layer_alone_quantized(prepare, tmp_path):
    prepare().save_pretrained(tmp_path)
    original, saved, rows = (
        tiny.build("llama"),
        load_packed(tmp_path, dtype=torch.float32),
        tiny.tokens(64, 32),
    )
    estimates = rank_saved_layers(original, saved, rows, {}).kl
    assert len(estimates) == 14
    for name, weight in tiny.weights(saved).items():
        alone = copy.deepcopy(original)
        alone.get_submodule(name).weight.data = weight
        assert estimates[name] == pytest.approx(tiny.kl(original, alone, rows), rel=0.4), name


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_damaged_layer_comes_first_whichever_it_is(architecture, kind, calibrated):
    # Where channels may be negated, a negated layer cannot be told from the negated one that it feeds.
    model = calibrated(architecture, bits=5 if kind == "negated" else 4)
    sound = copy.deepcopy(model.state_dict())
    names = [name for name in trainable_layers(model) if ".0." in name]
    firsts = []
    for name in names:
        torch.manual_seed(0)
        with torch.no_grad():
            DAMAGE[kind](model.get_submodule(name))
        firsts.append(next(iter(kl_by_layer(model, architecture))))
        model.load_state_dict(sound)
    assert firsts == names


def test_the_printed_overrides_can_be_pasted_and_cover_fused_layers(calibrated, tmp_path, capsys):
    model, damaged = copy.deepcopy(calibrated("llama")), "model.layers.0.self_attn.v_proj"
    DAMAGE["noise"](model.get_submodule(damaged))
    model.save_pretrained(tmp_path / "out")
    (tmp_path / "text.txt").write_text(" ".join(tiny.sentences(40)))
    main(
        [
            "inspect",
            str(tmp_path / "out"),
            "--reference",
            model.name_or_path,
            "--text",
            str(tmp_path / "text.txt"),
        ]
    )
    lines = capsys.readouterr().out.splitlines()
    assert next(line for line in lines if line.startswith("| model.")).split()[1] == damaged

    flag, value = shlex.split(lines[-1])
    overrides = json.loads(value)
    assert flag == "--overrides" and next(iter(overrides)) == "embed_tokens"
    config = QATConfig(embedding_bits=4, overrides=overrides)
    again = tiny.auto_class("llama").from_pretrained(model.name_or_path, quantization_config=config)
    wide = {name for name, layer in trainable_layers(again).items() if layer.grid.bits == 8}
    assert wide == {"model.embed_tokens", "lm_head", *(damaged.replace("v_", f"{k}_") for k in "qkv")}


def test_a_reference_with_other_layers_is_refused(calibrated, source, tmp_path, capsys):
    calibrated("llama").save_pretrained(tmp_path / "out")
    (tmp_path / "text.txt").write_text("Some words.")
    for other in (source(num_hidden_layers=3), source(intermediate_size=64)):
        with pytest.raises(SystemExit):
            main(
                ["inspect", str(tmp_path / "out"), "--reference", other, "--text", str(tmp_path / "text.txt")]
            )
        assert "has other layers" in capsys.readouterr().err


def test_a_spoiled_range_of_activations_comes_first(prepare, source, tmp_path, capsys):
    model, damaged = prepare(bits=8, activations="int8-static"), "model.layers.1.mlp.down_proj"
    calibrate(model, tiny.batches(4), reconstruction_passes=0)
    model.save_pretrained(tmp_path / "out")
    assert "import hf_qat" not in (tmp_path / "out/README.md").read_text()
    tensors = load_file(file := tmp_path / "out/model.safetensors")
    tensors[f"{damaged}.input_scale"] = tensors[f"{damaged}.input_scale"] / 32
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    (tmp_path / "text.txt").write_text(" ".join(tiny.sentences(40)))
    main(["inspect", str(tmp_path / "out"), "--reference", source(), "--text", str(tmp_path / "text.txt")])
    lines = capsys.readouterr().out.splitlines()
    assert next(line for line in lines if line.startswith("| model.")).split()[1] == damaged
    assert "modules_to_not_convert" in lines[-1]
