import itertools
import random
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, load_packed
from hf_qat.calibration import mixed_precision, sensitivity
from hf_qat.calibration.allocation import Choice, allocate
from hf_qat.calibration.batches import collect
from hf_qat.calibration.loose import round_loose
from hf_qat.calibration.mixed_precision import parse_size
from hf_qat.calibration.rounding import Compensation
from hf_qat.calibration.sensitivity import harm_by_bits
from hf_qat.cli import main
from hf_qat.formats.folder import read_manifest, weight_bytes
from hf_qat.grid.quantize import fake_quantize
from hf_qat.grid.scales import search_grid
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import trainable_layers
from tests import tiny


def train(model, folder, *flags):
    words = ["--model_name_or_path", model, "--output_dir", folder, "--max_length", 32, *flags]
    main(["train", *map(str, words)])
    return {name: scheme.bits for name, scheme in read_manifest(folder).schemes.items()}


@pytest.mark.parametrize(
    ("text", "size"), [("650MB", 650_000_000), ("650MiB", 681_574_400), ("1.1 gb", 1_100_000_000), ("12", 12)]
)
def test_sizes_are_read_in_their_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("seed", range(10))
def test_allocation_is_optimal_for_items_of_one_size(seed):
    draw = random.Random(seed)
    weights, limit = [draw.lognormvariate(0, 2) for _ in range(5)], draw.randint(10, 20)
    options = [{bits: Choice(bits, weight / 4**bits) for bits in (2, 3, 4)} for weight in weights]

    def harm(chosen):
        return sum(choices[bits].harm for choices, bits in zip(options, chosen, strict=True))

    fitting = [chosen for chosen in itertools.product((2, 3, 4), repeat=5) if sum(chosen) <= limit]
    assert tuple(allocate(options, limit)) == min(fitting, key=harm)


def test_sensitivity_follows_the_harm_that_a_layer_really_does(source):
    model, original = (
        AutoModelForCausalLM.from_pretrained(source(), quantization_config=QATConfig()),
        tiny.build("llama"),
    )
    layers = trainable_layers(model)
    batches = collect(model, tiny.batches(16), 10_000)
    estimated = harm_by_bits(model, list(layers.values()), batches)
    ratios = []
    for layer in layers.values():
        with torch.no_grad(), unquantized(layers.values()):
            before = layer.matrix.clone()
            round_loose(model, [layer], batches)
            layer.stand_in = layer.quantized().dequantize()
            actual = tiny.kl(original, model)
            layer.matrix.copy_(before)
        ratios.append(estimated[layer][4] / actual)
        assert estimated[layer][2] > estimated[layer][3] > estimated[layer][4] > estimated[layer][8]
    # It takes tokens to be independent, so it underrates a v_proj whose errors add up under attention.
    middle = statistics.median(ratios)
    assert sum(not middle / 1.5 < ratio < middle * 1.5 for ratio in ratios) <= 1


def test_one_huge_weight_on_a_loud_input_does_not_inflate_the_estimate(source):
    model = AutoModelForCausalLM.from_pretrained(source(), quantization_config=QATConfig())
    layer = model.model.layers[0].mlp.up_proj
    weight = layer.matrix
    variance = torch.ones(weight.shape[1])
    variance[3], weight[5, 3] = 100, 50 * weight.abs().max()
    error = fake_quantize(weight, *search_grid(weight, variance, layer.scheme), layer.scheme) - weight
    estimate = sensitivity._harm(layer, torch.ones(len(weight)), Compensation(variance.diag()))[4]
    assert estimate == pytest.approx(float((error.square() * variance).sum()), rel=0.5)


@pytest.mark.parametrize(
    ("excess", "room", "widths"), [(25, 0, {4}), (1000, 0, {3, 4, 8}), (2, 10_000, {4, 8})]
)
def test_bits_are_traded_only_for_a_clear_gain(source, tmp_path, monkeypatch, excess, room, widths):
    def estimates(model, layers, batches):
        worst = model.model.layers[0].self_attn.o_proj
        return {
            layer: {
                bits: (excess if layer is worst else 1) * layer.matrix.numel() / 4**bits
                for bits in (2, 3, 4, 8)
            }
            for layer in layers
        }

    monkeypatch.setattr(mixed_precision, "harm_by_bits", estimates)
    train(source(), tmp_path / "uniform", "--train_tokens", 64)
    limit = weight_bytes(tmp_path / "uniform") + room
    bits = train(source(), tmp_path / "limited", "--train_tokens", 64, "--max_size", limit)
    assert set(bits.values()) == widths


def test_a_size_limit_is_kept_by_mixing_widths(source, tmp_path):
    common = [source(num_hidden_layers=4, hidden_size=128), "--train_tokens", 512]
    train(common[0], tmp_path / "uniform", *common[1:])
    uniform = weight_bytes(tmp_path / "uniform")
    train(common[0], tmp_path / "same", *common[1:], "--max_size", uniform)
    assert weight_bytes(tmp_path / "same") <= uniform

    pinned = ["--overrides", '{"layers.3.mlp.down_proj": {"bits": 8}}']
    bits = train(common[0], tmp_path / "smaller", *common[1:], *pinned, "--max_size", uniform - 20_000)
    assert uniform - 50_000 < weight_bytes(tmp_path / "smaller") <= uniform - 20_000
    assert bits["model.layers.3.mlp.down_proj"] == 8 and {3, 4} <= set(bits.values())
    for block, fused in itertools.product(range(4), (("q_", "k_", "v_"), ("gate_", "up_"))):
        assert (
            len(
                {
                    b
                    for name, b in bits.items()
                    if f".{block}." in name and name.split(".")[-1].startswith(fused)
                }
            )
            == 1
        )
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "smaller")
    assert tiny.kl(stock, load_packed(tmp_path / "smaller")) < 1e-6
