import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, T5Config

from hf_qat import QATConfig, calibrate
from hf_qat.calibration import calibrate as steps
from hf_qat.calibration import reconstruction, stream
from hf_qat.calibration.products import Gram
from hf_qat.calibration.rounding import Compensation, compensated, round_layer
from hf_qat.errors import QATError
from hf_qat.grid.quantize import fake_quantize
from hf_qat.grid.scales import min_max_grid
from hf_qat.grid.scheme import Scheme
from tests import tiny
from tests.tiny import assert_same


@pytest.mark.parametrize("symmetric", [True, False])
def test_rounding_matches_the_textbook_form(symmetric):
    torch.manual_seed(0)
    scheme, weight = Scheme(3, 32, symmetric), torch.randn(8, 160)
    inputs = torch.randn(400, 160) @ torch.randn(160, 160)
    hessian, (scale, zero) = inputs.T @ inputs + 100 * torch.eye(160), min_max_grid(weight, scheme)

    expected, inverse = weight.double(), hessian.double().inverse()
    for column in hessian.diagonal().argsort(descending=True):
        error = (expected - fake_quantize(expected, scale, zero, scheme))[:, column]
        expected = expected - error.outer(inverse[column] / inverse[column, column])
        inverse = inverse - inverse[column].outer(inverse[column]) / inverse[column, column]
    ours = fake_quantize(
        compensated(weight, Compensation(hessian), scale, zero, scheme)[0], scale, zero, scheme
    )
    torch.testing.assert_close(ours, expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_products_keep_fp32_precision(autocast):
    rows = torch.randn(512, 600, generator=torch.Generator().manual_seed(0)).bfloat16()
    gram = Gram(600, rows.device)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        for part in rows.split(256):
            gram.add(part)
            ours = gram.matrix()
    torch.testing.assert_close(ours, rows.float().T @ rows.float(), atol=1e-3, rtol=5e-5)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("settings", [{}, {"bits": 3, "symmetric": False, "embedding_bits": 4}], ids=str)
def test_calibration_beats_round_to_nearest(architecture, settings, prepare, device):
    original, model = tiny.build(architecture), prepare(architecture, **settings).to(device)
    rounded = tiny.kl(original, model)
    calibrate(model, tiny.batches(8, 8))
    assert tiny.kl(original, model) < 0.85 * rounded


def test_reconstruction_alone_improves_on_round_to_nearest(prepare, monkeypatch):
    monkeypatch.setattr(steps, "fold_block", lambda *_: None)
    monkeypatch.setattr(steps, "round_block", lambda *_: None)
    original, model = tiny.build("llama"), prepare(bits=3)
    rounded, codes = tiny.kl(original, model), model.model.layers[0].mlp.up_proj.quantized().codes
    calibrate(model, tiny.batches(32, 8), reconstruction_passes=4)
    assert tiny.kl(original, model) < 0.85 * rounded
    assert not torch.equal(model.model.layers[0].mlp.up_proj.quantized().codes, codes)


def test_a_diverging_reconstruction_is_undone(prepare, monkeypatch):
    rounded, diverged = prepare(), prepare()
    monkeypatch.setattr(reconstruction, "_CODE_RATE", 10.0)
    calibrate(rounded, tiny.batches(), reconstruction_passes=0)
    calibrate(diverged, tiny.batches())
    assert_same(diverged.model.layers[0].state_dict(), rounded.model.layers[0].state_dict())


def test_passing_errors_between_outputs_lowers_their_cost(prepare):
    torch.manual_seed(0)
    layer, mixing = prepare().model.layers[0].mlp.up_proj, torch.randn(128, 16)
    weight, fisher = layer.matrix.clone(), mixing @ mixing.T

    def cost(known_fisher):
        round_layer(layer, weight, Compensation(torch.eye(64)), known_fisher)
        return (mixing.T @ (layer.quantized().dequantize() - weight)).square().sum()

    assert cost(fisher) < 0.7 * cost(None)


def test_padding_has_no_say(prepare):
    def weights(filler):
        model, mask = prepare(), (torch.arange(32) < torch.tensor([[32], [20], [9], [27]])).long()
        rows = [batch["input_ids"].where(mask.bool(), filler) for batch in tiny.batches()]
        calibrate(model, [{"input_ids": row, "attention_mask": mask} for row in rows])
        return tiny.weights(model)

    assert_same(weights(1), weights(200))


def test_hidden_states_on_disk_give_the_same_model(prepare, monkeypatch):
    in_memory, on_disk = prepare(), prepare()
    calibrate(in_memory, tiny.batches())
    monkeypatch.setattr(stream, "_ROOM_ON_A_CPU", 50_000)
    calibrate(on_disk, tiny.batches())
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
        calibrate(model, [torch.tensor([[5]])] if trouble == "one token" else tiny.batches())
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
        model, [{**batch, "labels": batch["input_ids"][:, :20].flip(0)} for batch in tiny.batches(8, 8)]
    )
    assert (model(**probe).logits - original(**probe).logits).square().mean() < 0.8 * rounded


def test_a_model_without_a_head_calibrates(source):
    original = AutoModel.from_pretrained(source())
    model = AutoModel.from_pretrained(source(), quantization_config=QATConfig())
    rounded = (model(tiny.tokens())[0] - original(tiny.tokens())[0]).square().mean()
    calibrate(model, tiny.batches(8, 8))
    assert (model(tiny.tokens())[0] - original(tiny.tokens())[0]).square().mean() < 0.8 * rounded


@pytest.mark.parametrize("batches", [[], [{"text": ["a"]}]])
def test_unusable_batches_are_refused(batches, prepare):
    with pytest.raises(QATError, match="batch"):
        calibrate(prepare(), batches)
