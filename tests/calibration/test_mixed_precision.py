import itertools
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, load_packed
from hf_qat.calibration import mixed_precision
from hf_qat.calibration.mixed_precision import Candidate, SizeLimit, allocate, allocate_in_time, parse_size
from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.serialization.folder import read_manifest, weight_bytes
from tests import tiny


def train(model, folder, *flags):
    words = ["--model_name_or_path", model, "--output_dir", folder, "--max_length", 32, *flags]
    main(["train", *map(str, words)])
    return {name: scheme.grid.bits for name, scheme in read_manifest(folder).schemes.items()}


def uniform_bytes(model, folder):
    quantized = AutoModelForCausalLM.from_pretrained(model, quantization_config=QATConfig())
    quantized.save_pretrained(folder / "uniform")
    return weight_bytes(folder / "uniform")


@pytest.mark.parametrize(
    ("text", "size"), [("650MB", 650_000_000), ("650MiB", 681_574_400), ("1.1 gb", 1_100_000_000), ("12", 12)]
)
def test_sizes_are_read_in_their_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("seed", range(10))
def test_allocation_is_optimal_for_items_of_one_size(seed):
    draw = random.Random(seed)
    weights, limit = [draw.lognormvariate(0, 2) for _ in range(5)], draw.randint(10, 20)
    options = [[Candidate({}, bits, weight / 4**bits) for bits in (2, 3, 4)] for weight in weights]
    fitting = [chosen for chosen in itertools.product(*options) if sum(each.size for each in chosen) <= limit]
    best = min(fitting, key=lambda chosen: sum(each.kl for each in chosen))
    assert tuple(allocate(options, limit - 2 * len(options))) == best


def test_allocation_stops_once_the_kl_is_low_enough():
    options = [[Candidate({}, 1, kl), Candidate({}, 2, 0)] for kl in (1, 4, 2)]
    assert [each.size for each in allocate(options, 100, enough=1)] == [1, 2, 2]


def test_a_limit_on_time_is_spent_where_it_saves_the_most():
    options = [[Candidate({}, 1, kl, [1]), Candidate({}, 2, 0, [2])] for kl in (1, 4, 2)]
    for time, sizes in (3, [1, 1, 1]), (4, [1, 2, 1]), (5.5, [1, 2, 2]), (6, [2, 2, 2]):
        assert [each.size for each in allocate_in_time(options, 100, [time])] == sizes


def test_a_large_group_that_does_not_fit_the_time_at_its_best_takes_its_second_best():
    head = [Candidate({}, 10, 20, [10]), Candidate({}, 11, 10, [14]), Candidate({}, 12, 0, [16])]
    options = [head, *([Candidate({}, 1, 1, [1]), Candidate({}, 2, 0, [2])] for _ in range(2))]
    assert sorted(each.size for each in allocate_in_time(options, 100, [16])) == [1, 1, 11]


def test_meeting_one_limit_on_time_does_not_break_the_other():
    kinds = [(1, 8, [1, 1]), (2, 0, [2, 1]), (2, 1, [1, 2])]
    options = [
        [Candidate({}, size, kl * weight, times) for size, kl, times in kinds] for weight in (1, 4, 16)
    ]
    chosen = allocate_in_time(options, 100, [4, 4])
    assert [each.times for each in chosen] == [[1, 1], [1, 2], [2, 1]]


@pytest.mark.parametrize("grid", NAMED_GRIDS)
def test_a_grid_of_one_width_is_refused_from_the_skeleton(grid):
    with torch.device("meta"):
        skeleton = tiny.build("llama", hidden_size=256, intermediate_size=256)
    with pytest.raises(QATError, match=f"--max_size mixes bit widths, and grid='{grid}' has only one"):
        SizeLimit("1GB", skeleton, torch.float32, QATConfig(grid=grid))


@pytest.mark.parametrize(
    ("excess", "room", "widths"), [(25, 0, {4}), (1000, 0, {3, 4, 5, 8}), (2, 10_000, {4, 5})]
)
def test_bits_are_traded_only_for_a_clear_gain(source, tmp_path, monkeypatch, excess, room, widths):
    def estimates(model, candidates, batches):
        worst = model.model.layers[0].self_attn.o_proj
        return {
            layer: {
                each: (excess if layer is worst else 1) * layer.matrix.numel() / 4**each.grid.bits
                for each in schemes
            }
            for layer, schemes in candidates.items()
        }

    monkeypatch.setattr(mixed_precision, "kl_of_schemes", estimates)
    limit = uniform_bytes(source(), tmp_path) + room
    bits = train(source(), tmp_path / "limited", "--train_tokens", 64, "--max_size", limit)
    assert set(bits.values()) == widths


def test_a_size_limit_is_kept_by_mixing_widths(source, tmp_path):
    common = [source(num_hidden_layers=4, hidden_size=128), "--train_tokens", 512]
    uniform = uniform_bytes(common[0], tmp_path)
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
