"""The exported files, read by the gguf package."""

import json

import gguf
import pytest
import torch
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, calibrate, load_packed
from hf_qat.errors import QATError
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.quantize import quantize
from hf_qat.grids.scheme import GGML_GRIDS, NAMED_GRIDS, QuantizedWeight, Scheme
from hf_qat.layers.plan import make_plan
from hf_qat.serialization import reader as saved_reader
from hf_qat.serialization.classes import saved_skeleton
from hf_qat.serialization.source import Source
from hf_qat.serialization.tensors import pack_layer, unpack_layer
from hf_qat.targets.gguf.blocks import BLOCK_TYPES, encode
from hf_qat.targets.gguf.size import LATER_METADATA_BYTES, file_bytes, tensor_bytes
from hf_qat.targets.gguf.tensors import layers_by_tensor
from hf_qat.targets.table import export
from tests import tiny
from tests.targets import models

_LAYERS = {
    "embed_tokens": "token_embd",
    "wte": "token_embd",
    "wpe": "position_embd",
    "lm_head": "output",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "w1": "ffn_gate_exps",
    "w2": "ffn_down_exps",
    "w3": "ffn_up_exps",
}


def read(folder):
    export(folder, "gguf", folder / "model.gguf")
    return gguf.GGUFReader(folder / "model.gguf")


def assert_same_weights(model, reader):
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    expected = tiny.weights(model)
    if model.config.tie_word_embeddings:
        assert "output" not in tensors
        expected.pop("lm_head", None)
    for name, weight in expected.items():
        kind = next(theirs for ours, theirs in _LAYERS.items() if name.endswith(ours))
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]  # of the block and the expert
        tensor = tensors[f"blk.{numbers[0]}.{kind}" if numbers else kind]
        grid = model.get_submodule(name).scheme.grid
        blocks = grid.name.upper() if grid.name != "int" else "Q8_0" if grid.bits == 8 else "Q4_0"
        is_exact_head = name.endswith("wte") and grid.name == "int"  # GPT-2's
        assert tensor.tensor_type.name == ("F32" if is_exact_head else blocks)
        found = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))[tuple(numbers[1:])]
        if grid.name == "nvfp4":
            found *= tensors[tensor.name.replace(".weight", ".scale")].data[(*numbers[1:], 0)[0]]
        if model.config.model_type in ("llama", "mistral", "mixtral") and kind in ("attn_q", "attn_k"):
            heads = found.split(model.config.head_dim)
            found = torch.cat([rows for head in heads for rows in (head[0::2], head[1::2])])
        tiny.assert_same(found, weight)


@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        "llama-untied",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma",
        "gemma3_vision",
        "gpt2",
        "mixtral",
        "phi3",
    ],
)
def test_each_family_decodes_to_our_weights(save, architecture):
    model, folder = save(architecture, group_size=32, embedding_bits=8)
    assert_same_weights(model, read(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"group_size": 64},
        {"group_size": -1, "embedding_bits": 4},
        {"bits": 8},
        {"bits": 2, "overrides": {"q_proj": {"bits": 3}, "down_proj": {"bits": 8}}},
    ],
)
def test_each_scheme_decodes_to_our_weights(save, settings):
    model, folder = save(**settings)
    assert_same_weights(model, read(folder))


def hostile_weights(seed):
    """Rows of any size from 1e-12 to 1e12, with faint groups, outliers, zeros and groups of one sign."""
    torch.manual_seed(seed)
    sizes = torch.logspace(-12, 12, 49).view(-1, 1, 1) * 30 ** -torch.rand(49, 16, 1)
    groups, kind = torch.randn(49, 16, 32) * sizes, torch.randint(12, (49, 16))
    groups[kind == 0], groups[kind == 1], groups[kind == 2] = 0, groups[kind == 1].abs(), -sizes[kind == 2]
    weight = groups.flatten(1) * torch.where(torch.rand(49, 512) < 0.002, 1e4, 1)
    weight[::5, :256] = 0
    return weight[: (49, 25, 20)[seed]]  # so that a scale for the whole tensor has several sizes too


@pytest.mark.parametrize("block_type", BLOCK_TYPES, ids=lambda each: f"{each.kind.name}-{each.grid}")
@pytest.mark.parametrize("seed", range(3))
def test_each_block_type_holds_any_weights_exactly(block_type, seed):
    weight, importance = hostile_weights(seed), torch.rand(512) ** 8 * (torch.arange(512) >= 32)
    scheme = Scheme(grid := NAMED_GRIDS.get(block_type.grid) or IntegerGrid(block_type.bits, 32))
    spanning, searched = grid.round_to_nearest(weight), grid.fit(weight, importance)
    found = [spanning, searched]
    if grid.nearby_changes:
        found.append(grid.nearby(searched).map(lambda each: each[-1 - seed] if each.ndim == 3 else each))
    for params in found:
        gains = [
            None
            if params is spanning or not (spec and spec.is_learned)
            else 3 * torch.randn_like(params.scale)
            for spec in map(grid.specs.get, ["scale", "minimum"])
        ]
        codes = quantize(weight, grid.rounding_scales(params))
        quantized = QuantizedWeight(codes, grid.with_gains(params, *gains), scheme)
        expected = quantized.dequantize()
        assert expected.isfinite().all() and not expected[::5, :256].any()
        tiny.assert_same(
            unpack_layer(pack_layer(quantized, "packed"), scheme, "packed").dequantize(), expected
        )
        decoded = gguf.dequantize(encode(quantized, block_type.kind).flatten(1).numpy(), block_type.kind)
        tiny.assert_same(torch.from_numpy(decoded) * (params.scale if grid.name == "nvfp4" else 1), expected)


@pytest.mark.parametrize(("mode", "start"), [("full", 0), ("lora", 8), ("scales", 2)])
@pytest.mark.slow("lora", "scales")
def test_llama_cpps_grids_decode_to_the_trained_weights(source, tmp_path, monkeypatch, mode, start):
    config = QATConfig(train_mode=mode, **models.mixing([*GGML_GRIDS, "mxfp4"], start))
    folder = source("llama" if mode == "lora" else "llama-untied", **models.DEEP_AND_WIDE)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    calibrate(model, tiny.batches(1), reconstruction_passes=1)
    calibrated = tiny.weights(model)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.02)
    model.train()(input_ids=(ids := tiny.tokens(2, 16)), labels=ids).loss.backward()
    optimizer.step()
    name = "model.layers.0.self_attn.q_proj"
    assert not torch.equal(tiny.weights(model)[name], calibrated[name])

    monkeypatch.setattr(saved_reader, "PIECE_SIZE", 64 * 256)  # cuts the tables into five bands
    for saved in (tmp_path / "checkpoint-1", tmp_path / "finished"):
        model.save_pretrained(saved)
        tiny.assert_same(tiny.weights(load_packed(saved)), tiny.weights(model))
        assert_same_weights(model, read(saved))


@pytest.mark.parametrize(
    ("overrides", "label"), [({}, "Q4_K_S"), ({"self_attn": {"grid": "q6_k"}}, "Q4_K_M")]
)
def test_the_file_is_labelled_by_the_type_of_most_weights(save, overrides, label):
    """Four of a block's seven matrices are attention's, but they hold the fewer weights."""
    _, folder = save(changes={**models.WIDE, "intermediate_size": 512}, grid="q4_k", overrides=overrides)
    assert read(folder).fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{label}"]


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_float_matrices_keep_their_dtype(prepare, source, tmp_path, dtype, kind):
    prepare(dtype=dtype).save_pretrained(tmp_path)
    table = next(tensor for tensor in read(tmp_path).tensors if tensor.name == "token_embd.weight")
    expected = AutoModelForCausalLM.from_pretrained(source("llama", dtype)).get_input_embeddings().weight
    assert table.tensor_type.name == kind
    tiny.assert_same(torch.tensor(gguf.dequantize(table.data, table.tensor_type)), expected.float())


@pytest.mark.parametrize(
    ("architecture", "dtype", "settings"),
    [
        ("gpt2", torch.float32, {"embedding_bits": 8}),
        (
            "gpt2",
            torch.float16,
            {"grid": "iq4_nl", "embedding_bits": 8, "overrides": {"wte": {"grid": "iq4_nl"}}},
        ),
        ("mixtral", torch.bfloat16, {"overrides": {"w1": {"bits": 8}, "w2": {"grid": "nvfp4"}}}),
        ("gemma3_vision", torch.bfloat16, {}),
    ],
)
def test_the_size_is_known_before_training(tmp_path, architecture, dtype, settings):
    for part in (models.build(architecture).to(dtype), tiny.chat_tokenizer()):
        part.save_pretrained(original := tmp_path / "model")
    config, skeleton = QATConfig(**settings), saved_skeleton(source := Source.open(original))
    bound = file_bytes(skeleton, make_plan(skeleton, config).schemes, dtype, source)
    model = tiny.auto_class(architecture).from_pretrained(original, quantization_config=config)
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(model, reader := read(tmp_path / "saved"))
    assert len(reader.data) == bound - LATER_METADATA_BYTES


def test_a_layers_bytes_add_up_to_the_files(source):
    skeleton = saved_skeleton(source := Source.open(source("mixtral")))
    totals = []
    for config in (QATConfig(grid="iq4_nl"), QATConfig(bits=8)):
        schemes = make_plan(skeleton, config).schemes
        shapes = {name: skeleton.get_submodule(name).weight.shape for name in schemes}
        layers = sum(tensor_bytes(schemes[name].grid, *shape) for name, shape in shapes.items())
        totals.append(file_bytes(skeleton, schemes, torch.float32, source) - layers)
    assert totals[0] == totals[1]
    groups = layers_by_tensor(skeleton, schemes)
    assert groups["blk.1.ffn_up_exps.weight"] == [f"model.layers.1.mlp.experts.{n}.w3" for n in range(4)]
    assert groups["blk.1.attn_k.weight"] == ["model.layers.1.self_attn.k_proj"]


def test_the_log_and_the_card_say_that_the_vision_part_is_left_out(save, tmp_path, caplog):
    _, folder = save("gemma3_vision", overrides={"vision_tower.*.fc1": {"bits": 8, "symmetric": False}})
    export(folder, "gguf", tmp_path / "out" / "model.gguf")
    assert "without model.vision_tower and model.multi_modal_projector" in caplog.text
    assert "the vision part is not in the file" in (tmp_path / "out" / "README.md").read_text()


def test_gpt2_trains_for_gguf_with_a_float_head_on_the_int_grid_alone(prepare):
    assert "lm_head" not in prepare("gpt2", target="gguf", grid="int").hf_quantizer.manifest.schemes
    assert prepare("gpt2", target="gguf").lm_head.grid.name == "q8_0"


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"do_sample": False}, {"temp": 0}),
        ({"do_sample": True, "min_p": 0.25}, {"temp": 1, "min_p": 0.25}),
        (
            {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 2},
            {"temp": 0.5, "top_k": 20, "top_p": 0.75, "penalty_repeat": 2, "penalty_last_n": 64},
        ),
    ],
)
def test_sampling_defaults_are_written(save, stated, expected):
    _, folder = save()
    (folder / "generation_config.json").write_text(json.dumps(stated))
    fields = read(folder).fields
    assert {key.split(".")[2]: fields[key].contents() for key in fields if ".sampling." in key} == expected


def test_more_stop_tokens_than_gguf_has_keys_for_are_refused(save):
    with pytest.raises(QATError, match="shorten eos_token_id"):
        read(save(changes={"eos_token_id": list(range(7))})[1])


def test_the_context_ends_at_a_window_that_llama_cpp_lacks(save, caplog):
    _, folder = save("mistral", {"sliding_window": 24})
    assert read(folder).fields["llama.context_length"].contents() == 24
    assert "sliding window" in caplog.text


@pytest.mark.parametrize(
    ("part", "step", "cause"),
    [
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "splits text"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(save, part, step, cause):
    tokenizer = tiny.tokenizer()
    setattr(tokenizer.backend_tokenizer, part, step)
    with pytest.raises(QATError, match=f"{cause}.*'gptq' or 'float'"):
        read(save(tokenizer=tokenizer)[1])


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_missing_tokenizer_is_refused(save, architecture):
    _, folder = save(architecture)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(QATError, match="GGUF holds the tokenizer"):
        read(folder)
