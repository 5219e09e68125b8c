"""What was trained is what is loaded."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, pipeline

from hf_qat import QATConfig, QuantizerPlugin, load_packed
from hf_qat.errors import QATError
from hf_qat.layers.trainable import trainable_layers
from tests import tiny
from tests.tiny import assert_same

SETTINGS = [
    {},
    {"bits": 2, "group_size": 32, "symmetric": False},
    {"bits": 3, "group_size": 16, "signed_scales": True, "overrides": {"*.1": {"bits": 5}}},
    {"bits": 3, "group_size": -1, "symmetric": False, "overrides": {"*.1": {"bits": 6}}},
    {"bits": 8},
    {"bits": 8, "group_size": 32, "symmetric": False, "embedding_bits": 8},
    {"embedding_bits": 4},
    {"embedding_bits": 8, "group_size": -1},
    {"overrides": {"*.0": {"bits": 8, "group_size": -1}}},
]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_logits_survive_saving(architecture, settings, prepare, tmp_path):
    model = tiny.disturb(prepare(architecture, **settings))
    model.save_pretrained(tmp_path)
    expanded, report = tiny.auto_class(architecture).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    packed = load_packed(tmp_path)
    for loaded in (expanded, packed):
        torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-5, rtol=0)
    assert_same(tiny.weights(packed), tiny.weights(model))


@pytest.mark.parametrize("architecture", ["llama-untied", "gpt2"])
@pytest.mark.parametrize("source_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_files_hold_the_weights_of_the_forward_pass(
    architecture, source_dtype, precision, prepare, tmp_path, device
):
    model = prepare(architecture, source_dtype, embedding_bits=4).to(device)
    autocast = torch.autocast(
        device.type, torch.half if precision == "fp16" else torch.bfloat16, precision != "fp32"
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    rows = tiny.tokens().to(device)
    for _ in range(3):
        with autocast:
            loss = model(input_ids=rows, labels=rows).loss
        loss.backward()
        optimizer.step()
    with autocast, torch.no_grad():
        used = {name: layer.weight.cpu() for name, layer in trainable_layers(model).items()}
    model.save_pretrained(tmp_path)

    loaded = load_packed(tmp_path, dtype=torch.float32)
    assert_same({name: loaded.get_submodule(name).weight for name in used}, used)
    torch.testing.assert_close(tiny.logits(loaded.to(device)), tiny.logits(model), atol=1e-5, rtol=0)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == str(source_dtype).removeprefix(
        "torch."
    )
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if tensor.is_floating_point():
            assert tensor.dtype == (torch.float16 if name.endswith("weight_scale") else source_dtype)


_WITHOUT_OUR_PACKAGE = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    rows = torch.load(folder + "/rows.pt")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    except Exception:
        continue
    torch.save(model(rows).logits.detach(), folder + "/logits.pt")
assert "hf_qat" not in sys.modules
"""


def test_a_process_without_our_package_loads_exactly_or_raises(prepare, tmp_path):
    cases = [(name, torch.float32, settings) for name in ("llama", "gpt2") for settings in SETTINGS]
    cases += [("llama", torch.bfloat16, {}), ("llama", torch.bfloat16, {"embedding_bits": 4})]
    cases += [("llama", torch.bfloat16, {"grid": grid}) for grid in ("nvfp4", "mxfp4")]
    cases += [("mixtral", torch.float32, {"grid": "nvfp4", "target": target}) for target in (None, "vllm")]
    expected = {}
    for index, (architecture, dtype, settings) in enumerate(cases):
        model, folder = tiny.disturb(prepare(architecture, dtype, **settings)), tmp_path / str(index)
        model.save_pretrained(folder)
        torch.save(tiny.tokens(), folder / "rows.pt")
        expected[folder] = tiny.logits(model)
    subprocess.run([sys.executable, "-c", _WITHOUT_OUR_PACKAGE, *map(str, expected)], check=True)

    for (architecture, _, settings), (folder, logits) in zip(cases, expected.items(), strict=True):
        if architecture == "llama" and settings.get("embedding_bits") != 8:
            assert (folder / "logits.pt").exists(), settings
        if (folder / "logits.pt").exists():
            torch.testing.assert_close(torch.load(folder / "logits.pt"), logits, atol=1e-5, rtol=0)


def test_every_setting_reaches_the_model_the_file_and_the_config(prepare, tmp_path):
    model = prepare(
        bits=3,
        group_size=32,
        symmetric=False,
        modules_to_not_convert=["layers.1.mlp"],
        overrides={"o_proj": {"bits": 8, "group_size": -1, "symmetric": True}},
    )
    used = model.model.layers[0].mlp.down_proj.weight
    assert max(len(group.unique()) for group in used.reshape(-1, 32)) == 8
    model.save_pretrained(tmp_path)

    tensors = load_file(tmp_path / "model.safetensors")
    shapes = {name.removeprefix("model.layers."): tuple(tensor.shape) for name, tensor in tensors.items()}
    assert shapes["0.mlp.down_proj.weight_packed"] == (64, 128 * 3 // 32)
    assert shapes["0.mlp.down_proj.weight_scale"] == (64, 4)
    assert shapes["0.mlp.down_proj.weight_zero_point"] == (64 * 3 // 32, 4)
    assert shapes["0.self_attn.o_proj.weight_packed"] == (64, 16)
    assert shapes["0.self_attn.o_proj.weight_scale"] == (64, 1)
    assert shapes["1.mlp.down_proj.weight"] == (64, 128)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]
    described = {
        tuple(g["weights"][key] for key in ("num_bits", "group_size", "symmetric")) for g in groups.values()
    }
    assert described == {(3, 32, False), (8, None, True)}


def test_learned_scales_and_biases_are_the_saved_ones(prepare, tmp_path):
    model = prepare("llama-untied")
    layer = model.model.layers[0].mlp.up_proj
    scale, bias = layer.quantized().params.scale.detach(), layer.bias.detach().clone()
    plugin = QuantizerPlugin(calibration_tokens=0, scale_learning_rate=0.02)
    trainer = Trainer(model, tiny.arguments(tmp_path), train_dataset=tiny.dataset(), callbacks=[plugin])
    trainer.train()
    trainer.save_model(tmp_path)

    tensors = load_file(tmp_path / "model.safetensors")
    assert (layer.quantized().params.scale != scale).float().mean() > 0.8
    assert (layer.bias != bias).all()
    assert_same(tensors["model.layers.0.mlp.up_proj.weight_scale"].float(), layer.quantized().params.scale)
    assert_same(tensors["model.layers.0.mlp.up_proj.bias"], layer.bias)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("embedding_bits", [None, 4])
def test_a_tied_head_stays_tied_and_is_stored_once(architecture, embedding_bits, prepare, tmp_path):
    model = prepare(architecture, embedding_bits=embedding_bits)
    trainer = Trainer(
        model, tiny.arguments(tmp_path), train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin()]
    )
    trainer.train()
    trainer.save_model(tmp_path)

    tables = [
        name for name, tensor in load_file(tmp_path / "model.safetensors").items() if len(tensor) == 257
    ]
    assert len(tables) == (2 if embedding_bits else 1)  # codes and scales, or the float table
    expanded = AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in (model, load_packed(tmp_path), expanded):
        head, table = each.get_output_embeddings(), each.get_input_embeddings()
        assert_same(head.weight, model.get_input_embeddings().weight)
        assert {*map(id, head.parameters())} == {*map(id, table.parameters())}


def test_conv1d_groups_run_along_the_inputs(prepare, tmp_path):
    model = prepare("gpt2", bits=2, group_size=32)
    weight = model.transformer.h[0].mlp.c_fc.weight
    assert weight.shape == (64, 256)
    assert max(len(group.unique()) for group in weight.T.reshape(-1, 32)) <= 4
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["transformer.h.0.mlp.c_fc.weight_scale"].shape == (
        256,
        2,
    )


@pytest.mark.parametrize("symmetric", [True, False])
def test_extreme_weights_stay_finite(symmetric, tmp_path):
    original = tiny.build("llama")
    weight = original.model.layers[0].mlp.down_proj.weight.detach()
    weight[0], weight[1, :64], weight[2], weight[3, 5] = 0, 0, 1e-8, 1e4
    original.save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=QATConfig(symmetric=symmetric)
    )
    Trainer(
        model, tiny.arguments(tmp_path), train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin()]
    ).train()
    model(input_ids=tiny.tokens(), labels=tiny.tokens()).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(tmp_path / "out")
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "out/model.safetensors").values())
    assert tiny.logits(load_packed(tmp_path / "out")).isfinite().all()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_model_generates_and_saves_again(architecture, dtype, prepare, tmp_path, device):
    model = tiny.disturb(prepare(architecture, embedding_bits=4))
    model.save_pretrained(tmp_path / "first")
    packed = load_packed(tmp_path / "first", dtype=dtype, device_map=device)
    assert not [name for name, tensor in packed.named_parameters() if tensor.ndim > 1]

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "first")
    options = {"max_new_tokens": 8, "do_sample": False}
    text = pipeline("text-generation", model=packed, tokenizer=tokenizer)("The cat", **options)[0][
        "generated_text"
    ]
    assert text.startswith("The cat") and len(text) > 7
    if dtype == torch.float32:
        prompt = tiny.tokens(1, 4)
        assert_same(packed.generate(prompt.to(device), **options).cpu(), model.generate(prompt, **options))
    packed.save_pretrained(tmp_path / "second")
    assert_same(tiny.weights(load_packed(tmp_path / "second")), tiny.weights(model))


def test_shards_load_and_do_not_outlive_a_later_save(prepare, tmp_path):
    model = prepare()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same(tiny.weights(load_packed(tmp_path)), tiny.weights(model))
    tiny.disturb(model).save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


def test_a_failed_save_keeps_the_earlier_model(prepare, tmp_path):
    model = prepare()
    model.save_pretrained(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    model.model.layers[1].mlp.up_proj.latent.detach()[0, 0] = torch.nan
    with pytest.raises(QATError, match="NaN"):
        model.save_pretrained(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("lost", ["model.layers.0.mlp.up_proj.weight_scale", "model.norm.weight"])
def test_a_missing_tensor_raises(lost, prepare, tmp_path):
    prepare().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[lost]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(QATError, match=lost):
        load_packed(tmp_path)
