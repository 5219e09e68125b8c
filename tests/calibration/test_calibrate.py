import re
from collections import defaultdict
from functools import partial

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, T5Config

from benchmarks.quality.cases import ABLATIONS
from benchmarks.quality.variants import calibration_steps
from hf_qat import QATConfig, calibrate
from hf_qat.calibration import activation_cache, reconstruction
from hf_qat.calibration.calibrate import default_steps
from hf_qat.calibration.layerwise import gptq
from hf_qat.errors import QATError
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.layers.trainable import trainable_layers
from tests import tiny
from tests.tiny import assert_same


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("settings", [{}, {"bits": 3, "symmetric": False, "embedding_bits": 4}], ids=str)
def test_calibration_beats_round_to_nearest(architecture, settings, prepare, device):
    original, model = tiny.build(architecture), prepare(architecture, **settings).to(device)
    rounded = tiny.kl(original, model)
    calibrate(model, tiny.batches(2, 32))
    assert tiny.kl(original, model) < 0.85 * rounded


ONLY = {
    "dense layers": ("llama", {}),
    "experts": ("mixtral", {"modules_to_not_convert": ["self_attn"]}),
    "the head": ("qwen2", {"modules_to_not_convert": ["layers", "embed_tokens"], "embedding_bits": 4}),
}


@pytest.mark.parametrize("grid", tiny.SOME_GRIDS)
@pytest.mark.parametrize("part", ONLY)
def test_calibration_beats_round_to_nearest_on_every_grid(part, grid, source):
    (architecture, settings), width = ONLY[part], max(64, NAMED_GRIDS[grid].block_size)
    folder = source(architecture, hidden_size=width, intermediate_size=width, num_hidden_layers=1)
    config = QATConfig(
        grid=grid, overrides={"lm_head": {"grid": grid}} if part == "the head" else {}, **settings
    )
    original = AutoModelForCausalLM.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    assert {layer.grid.name for layer in trainable_layers(model).values()} == {grid}
    rounded = tiny.kl(original, model)
    calibrate(model, tiny.batches(1, 64))
    assert tiny.kl(original, model) < 0.9 * rounded


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_is_rounded_for_the_outliers_among_its_inputs(is_tied, tmp_path):
    original = tiny.build("gpt2", tie_word_embeddings=is_tied)
    with torch.no_grad():  # as in the real GPT-2: a huge input that all logits weigh alike
        original.transformer.ln_f.bias[5], original.lm_head.weight[:, 5] = 100, 0.03
    original.save_pretrained(tmp_path)
    config = QATConfig(embedding_bits=4, modules_to_not_convert=["h", "wpe"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    rounded = tiny.kl(original, model)
    calibrate(model, tiny.batches(2, 32))
    assert tiny.kl(original, model) < 0.2 * rounded


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_fused_layers_share_a_tensor_scale_that_fits_their_weights_after_scaling(architecture, prepare):
    def enlarge(block):
        for layer in block.layers[::2]:  # one or two of each fused set
            layer.matrix.mul_(64)

    model, (_, *later_steps) = prepare(architecture, grid="nvfp4"), default_steps()
    calibrate(model, tiny.batches(1), steps=[enlarge, *later_steps])
    scales = defaultdict(set)
    for name, layer in trainable_layers(model).items():
        scales[re.sub(r"\b([qkv]|gate|up)_proj|\bw[13]$", "fused", name)].add(float(layer.shared_scale))
        assert layer.quantized_matrix().abs().max() > 0.7 * layer.matrix.abs().max()
    assert len(scales) < 0.7 * len(trainable_layers(model)) and {*map(len, scales.values())} == {1}


def test_each_ablation_of_the_quality_benchmark_gives_a_model_of_its_own(prepare):
    def kl(variant):
        model = prepare(bits=3)
        calibrate(model, tiny.batches(2, 16), reconstruction_passes=0, steps=calibration_steps(variant))
        return tiny.kl(tiny.build("llama"), model)

    found = [kl(variant) for variant in ("", *ABLATIONS)]
    assert len(set(found)) == len(found) and max(found) < tiny.kl(tiny.build("llama"), prepare(bits=3))


def test_each_part_of_the_gptq_step_can_be_left_out_and_is_then_missed(prepare):
    def kl(**options):
        model = prepare(bits=3)
        calibrate(model, tiny.batches(1, 64), steps=[partial(gptq, **options)])
        return tiny.kl(tiny.build("llama"), model)

    assert kl() < min(kl(input_error_correction=False), kl(output_feedback=False))


def test_reconstruction_alone_improves_on_round_to_nearest(prepare):
    original, model = tiny.build("llama"), prepare(bits=3)
    rounded, codes = tiny.kl(original, model), model.model.layers[0].mlp.up_proj.quantized().codes
    calibrate(model, tiny.batches(32, 8), steps=[partial(reconstruction.reconstruct, passes=4)])
    assert tiny.kl(original, model) < 0.85 * rounded
    assert not torch.equal(model.model.layers[0].mlp.up_proj.quantized().codes, codes)


def test_a_diverging_reconstruction_is_undone(prepare, monkeypatch):
    rounded, diverged = prepare(), prepare()
    monkeypatch.setattr(reconstruction, "_CODE_RATE", 10.0)
    calibrate(rounded, tiny.batches(4), reconstruction_passes=0)
    calibrate(diverged, tiny.batches(4), reconstruction_passes=1)
    assert_same(diverged.model.layers[0].state_dict(), rounded.model.layers[0].state_dict())


@pytest.mark.parametrize(
    ("bits", "is_enough", "passes"), [(2, False, 6), (3, False, 3), (4, False, 0), (4, True, 1), (5, True, 0)]
)
def test_reconstruction_follows_the_bits_and_the_tokens_read(bits, is_enough, passes, prepare, monkeypatch):
    tokens = sum(batch["input_ids"].numel() for batch in tiny.batches(2))
    monkeypatch.setattr("hf_qat.calibration.reconstruction.AMPLE_TOKENS", tokens + (not is_enough))
    default, explicit = prepare(bits=bits), prepare(bits=bits)
    calibrate(default, tiny.batches(2))
    calibrate(explicit, tiny.batches(2), reconstruction_passes=passes)
    assert_same(default.state_dict(), explicit.state_dict())


def test_padding_has_no_say(prepare):
    def weights(filler):
        model, mask = prepare(), (torch.arange(32) < torch.tensor([[32], [20], [9], [27]])).long()
        rows = [batch["input_ids"].where(mask.bool(), filler) for batch in tiny.batches(3)]
        calibrate(model, [{"input_ids": row, "attention_mask": mask} for row in rows])
        return tiny.weights(model)

    assert_same(weights(1), weights(200))


def test_hidden_states_on_disk_give_the_same_model(prepare, monkeypatch):
    in_memory, on_disk = prepare(), prepare()
    calibrate(in_memory, tiny.batches(3))
    monkeypatch.setattr(activation_cache, "_ROOM_ON_A_CPU", 50_000)
    calibrate(on_disk, tiny.batches(3))
    assert_same(on_disk.state_dict(), in_memory.state_dict())


def test_the_callers_state_is_left_alone(prepare):
    model, batches = prepare("gpt2").train(), iter(tiny.batches(8, 4, 32))
    state = torch.get_rng_state()
    calibrate(model, batches, max_tokens=256)
    assert len(list(batches)) == 6
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("trouble", ["one token", "dead channel", "dead layer", "huge activation"])
@pytest.mark.parametrize("autocast", [False, True])
def test_degenerate_data_gives_a_finite_model(trouble, autocast, tmp_path, caplog):
    original = tiny.build("llama")
    norm = original.model.layers[0].post_attention_layernorm.weight.detach()
    place, value = {"dead channel": (3, 0), "dead layer": (..., 0), "huge activation": (3, 1e5)}.get(
        trouble, (0, 1)
    )
    norm[place] = value
    original.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QATConfig(embedding_bits=4))
    with torch.autocast("cpu", torch.bfloat16, autocast):
        calibrate(model, [torch.tensor([[5]])] if trouble == "one token" else tiny.batches(2))
    assert tiny.logits(model).isfinite().all()
    assert ("quality will suffer" in caplog.text) == (trouble == "one token")


def test_an_encoder_decoder_model_calibrates(tmp_path):
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=257, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    original = AutoModelForSeq2SeqLM.from_config(config).eval()
    original.save_pretrained(tmp_path)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, quantization_config=QATConfig())
    probe = {"input_ids": tiny.tokens(8), "labels": tiny.tokens(8, 12, seed=1)}
    rounded = (model(**probe).logits - original(**probe).logits).square().mean()
    calibrate(
        model, [{**batch, "labels": batch["input_ids"][:, :20].flip(0)} for batch in tiny.batches(2, 32)]
    )
    assert (model(**probe).logits - original(**probe).logits).square().mean() < 0.8 * rounded


def test_a_model_without_a_head_calibrates(source):
    original = AutoModel.from_pretrained(source())
    model = AutoModel.from_pretrained(source(), quantization_config=QATConfig())
    rounded = (model(tiny.tokens())[0] - original(tiny.tokens())[0]).square().mean()
    calibrate(model, tiny.batches(2, 32))
    assert (model(tiny.tokens())[0] - original(tiny.tokens())[0]).square().mean() < 0.8 * rounded


def test_checkpoints_are_refused_for_a_sharded_model(prepare, monkeypatch):
    monkeypatch.setattr("hf_qat.calibration.calibrate.is_sharded", lambda model: True)
    with pytest.raises(QATError, match="leave out checkpoints"):
        calibrate(prepare(), tiny.batches(1), checkpoints=object())


@pytest.mark.parametrize("batches", [[], [{"text": ["a"]}]])
def test_unusable_batches_are_refused(batches, prepare):
    with pytest.raises(QATError, match="batch"):
        calibrate(prepare(), batches)
