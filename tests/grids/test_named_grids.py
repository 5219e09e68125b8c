"""Each grid that has a name of its own, from calibration to the saved file."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.layers.states import forget_grid
from hf_qat.layers.trainable import trainable_layers
from tests import tiny
from tests.tiny import assert_same

every_grid = pytest.mark.parametrize("grid", tiny.SOME_GRIDS)


def shape(grid, architecture="llama"):
    """One block, as wide as the grid needs."""
    width = max(64, NAMED_GRIDS[grid].block_size)
    inner = {"n_inner" if architecture == "gpt2" else "intermediate_size": width}
    heads = {} if architecture == "gpt2" else {"head_dim": width // 4}
    return {"hidden_size": width, "num_hidden_layers": 1, **inner, **heads}


@pytest.fixture
def load(source):
    def load(grid, architecture="llama", dtype=torch.float32, **settings):
        folder = source(architecture, dtype, **shape(grid, architecture))
        return AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=QATConfig(grid=grid, **settings)
        )

    return load


def reopened(folder, **settings):
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = QATConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, config=config)


def grids(model):
    return {layer.grid for layer in trainable_layers(model).values()}


def codes(model):
    return torch.cat([layer.quantized().codes.flatten() for layer in trainable_layers(model).values()])


@every_grid
@pytest.mark.parametrize("mode", ["full", "lora", "scales"])
def test_what_is_calibrated_and_trained_is_what_is_saved(grid, mode, load, tmp_path, device):
    original, model = tiny.build("llama", **shape(grid)), load(grid, train_mode=mode).to(device)
    rounded = tiny.kl(original, model)
    calibrate(model, tiny.batches(8, 8))
    assert tiny.kl(original, model) < 0.9 * rounded

    before, rows = codes(model), tiny.tokens(4, 16)
    loss = model(rows.to(device), labels=rows.to(device)).loss.item()
    arguments = tiny.arguments(
        tmp_path,
        max_steps=4,
        learning_rate=1e-3,
        save_strategy="steps",
        save_steps=4,
        use_cpu=device.type == "cpu",
    )
    examples = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=examples, callbacks=[QuantizerPlugin()]).train()
    assert model(rows.to(device), labels=rows.to(device)).loss < loss
    assert torch.equal(codes(model), before) == (mode == "scales")
    assert all(gain.any() for layer in trainable_layers(model).values() for gain in layer.gains)

    model.save_pretrained(tmp_path / "model")
    for folder in "model", "checkpoint-4":
        packed = load_packed(tmp_path / folder, device_map=device)
        assert_same(tiny.weights(packed), tiny.weights(model))
        torch.testing.assert_close(tiny.logits(packed), tiny.logits(model), atol=1e-5, rtol=0)
        again = reopened(tmp_path / folder, train_mode=mode).to(device)
        assert grids(again) == {NAMED_GRIDS[grid]}
        assert_same(tiny.weights(again), tiny.weights(model))


@every_grid
def test_a_checkpoint_resumes_exactly_and_in_no_other_grid(grid, load, source, tmp_path):
    def run(model, checkpoint=None):
        arguments = tiny.arguments(tmp_path, save_strategy="steps", save_steps=2)
        QATTrainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(0)]).train(
            checkpoint
        )
        return model.state_dict()

    settings = {"embedding_bits": 8, "overrides": {"lm_head": {"grid": grid}}}
    unbroken = run(load(grid, "gpt2", **settings))
    assert_same(run(load(grid, "gpt2", **settings), str(tmp_path / "checkpoint-2")), unbroken)
    config = QATConfig(group_size=32, embedding_bits=4)
    other = AutoModelForCausalLM.from_pretrained(
        source("gpt2", **shape(grid, "gpt2")), quantization_config=config
    )
    with pytest.raises(QATError, match=f"grid='{grid}'"):
        run(other, str(tmp_path / "checkpoint-2"))


@every_grid
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_tables_conv1d_and_experts_are_saved_exactly(grid, architecture, load, tmp_path):
    table = "wte" if architecture == "gpt2" else "embed_tokens"
    model = tiny.disturb(load(grid, architecture, embedding_bits=8, overrides={table: {"grid": grid}}))
    model.save_pretrained(tmp_path)
    assert_same(tiny.weights(load_packed(tmp_path)), tiny.weights(model))
    for loaded in load_packed(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path):
        torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-5, rtol=0)


@every_grid
def test_the_size_is_foreseen_and_older_readers_are_kept_out(grid, load, tmp_path):
    model = load(grid)
    model.save_pretrained(tmp_path)
    layer, name = model.model.layers[0].mlp.up_proj, "model.layers.0.mlp.up_proj."
    stored = [each for key, each in load_file(tmp_path / "model.safetensors").items() if key.startswith(name)]
    assert sum(each.nbytes for each in stored if each.dtype != torch.int64) == layer.grid.stored_bytes(
        *layer.matrix.shape
    )
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["hf_qat"]["format_version"] == 3


@every_grid
def test_learned_gains_merge_into_the_weight_before_a_new_calibration(grid, load):
    layer = load(grid).model.layers[0].mlp.up_proj
    for gain in layer.gains:
        gain.detach().normal_(0, 0.2)
    trained = layer.quantized_matrix()
    forget_grid(layer)
    assert not any(gain.any() for gain in layer.gains)
    assert (layer.quantized_matrix() != trained).float().mean() < 0.01


@every_grid
def test_a_loop_of_ones_own_ends_the_claim_to_follow_the_ancestor(grid, load, tmp_path):
    def follows():
        model.save_pretrained(tmp_path)
        config = json.loads((tmp_path / "config.json").read_text())
        return "follows_ancestor" in config["quantization_config"]["hf_qat"]["settings"]

    model = load(grid)
    calibrate(model, tiny.batches(2), reconstruction_passes=1)
    assert follows()
    model(tiny.tokens(), labels=tiny.tokens()).loss.backward()
    torch.optim.Adam(model.parameters()).step()
    assert not follows()


@pytest.mark.parametrize(
    ("grid", "dtype"), [("nvfp4", torch.bfloat16), ("nvfp4", torch.float32), ("mxfp4", torch.bfloat16)]
)
def test_compressed_tensors_decodes_fp4_to_the_trained_weights(grid, dtype, load, tmp_path):
    model = load(grid, dtype=dtype)
    calibrate(model, tiny.batches())
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert AutoConfig.from_pretrained(tmp_path).quantization_config["quant_method"] == "compressed-tensors"
    torch.testing.assert_close(tiny.logits(stock), tiny.logits(model), atol=1e-5, rtol=0)
    assert_same(
        {name: stock.get_submodule(name).weight.float() for name in tiny.weights(model)}, tiny.weights(model)
    )


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_layers_that_a_runtime_fuses_share_their_tensor_scale(is_calibrated, tmp_path):
    original = tiny.build("llama")
    block = original.model.layers[0]
    block.self_attn.k_proj.weight.data *= 8
    block.mlp.gate_proj.weight.data *= 8
    original.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QATConfig(grid="nvfp4"))
    if is_calibrated:
        calibrate(model, tiny.batches())
    model.save_pretrained(tmp_path / "saved")
    tensors = load_file(tmp_path / "saved" / "model.safetensors")
    for names in ["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]:
        assert len({float(tensors[f"model.layers.0.{name}_proj.weight_global_scale"]) for name in names}) == 1


def test_a_saved_model_changes_its_grid_only_when_asked(load, tmp_path):
    load("iq4_nl", overrides={"down_proj": {"bits": 8}}).save_pretrained(tmp_path / "iq4")
    wide = IntegerGrid(8, -1)
    assert grids(reopened(tmp_path / "iq4", bits=4)) == {NAMED_GRIDS["iq4_nl"], wide}
    assert grids(reopened(tmp_path / "iq4", grid="nvfp4")) == {NAMED_GRIDS["nvfp4"], wide}
    assert grids(reopened(tmp_path / "iq4", grid="int")) == {IntegerGrid(4, 64), wide}
    (narrow := reopened(tmp_path / "iq4", bits=3, symmetric=False)).save_pretrained(tmp_path / "int3")
    assert grids(narrow) == {IntegerGrid(3, 64, False), IntegerGrid(8, -1, False)}
    assert grids(reopened(tmp_path / "int3", grid="iq4_nl")) == {NAMED_GRIDS["iq4_nl"], wide}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": "q9"}, "grid='q9' is unknown: use 'int', .*'iq4_nl'"),
        ({"grid": "nvfp4", "bits": 3}, "bits=3 contradicts grid='nvfp4'"),
        ({"grid": "iq4_nl", "group_size": 64}, "group_size=64 contradicts"),
        ({"grid": "iq4_nl", "symmetric": False}, "symmetric=False contradicts"),
        ({"overrides": {"mlp": {"grid": "nvfp4", "bits": 8}}}, r"overrides\['mlp'\].bits=8 contradicts"),
        ({"grid": "nvfp4", "overrides": {"mlp": {"group_size": 32}}}, "group_size=32 contradicts"),
        ({"grid": "q4_k"}, "256 in grid='q4_k' do not divide the 64 inputs .* use grid='iq4_nl', .*'gguf'"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_load(settings, message, prepare):
    with pytest.raises(QATError, match=message):
        prepare(**settings)
