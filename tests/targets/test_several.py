"""One model for several runtimes."""

from itertools import permutations

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat.cli import main
from hf_qat.grids.integer import IntegerGrid
from hf_qat.targets.table import open_export
from tests import tiny


@pytest.mark.parametrize(
    ("targets", "settings", "blocks", "head_bits"),
    [
        (["mlx", "onnx"], {}, IntegerGrid(4, 64, signed_scales=True), 4),
        (["onnx", "libtorch"], {}, IntegerGrid(4, 32, signed_scales=True), 4),
        (["gguf", "libtorch"], {}, IntegerGrid(4, 32, signed_scales=True), 8),
        (["mlx", "vllm"], {}, IntegerGrid(4, 64), None),
        (["mlx"], {"bits": 6}, IntegerGrid(6, 64, signed_scales=True), 6),
        (["mlx"], {"bits": 2}, IntegerGrid(2, 64, signed_scales=True), 4),
    ],
)
def test_the_grid_suits_all_in_any_order(prepare, targets, settings, blocks, head_bits):
    for order in permutations(targets):
        model = prepare(target=order, **settings)
        assert model.model.layers[0].mlp.up_proj.grid == blocks
        assert getattr(getattr(model.lm_head, "grid", None), "bits", None) == head_bits


def test_one_run_gives_four_runtimes_the_same_weights(source, tmp_path):
    flags = ["--model_name_or_path", source(), "--output_dir", str(tmp_path), "--train_tokens", "1024"]
    main(["train", *flags, "--target", "gguf", "mlx", "onnx", "vllm"])
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)  # by compressed-tensors, whose files vLLM reads
    tiny.logits(stock)  # which expands its weights
    for name in "model.gguf", "mlx", "onnx":
        exported = open_export(str(tmp_path / name)).load()
        layers = {key: each for key, each in exported.named_modules() if key.endswith("_proj")}
        assert len(layers) == 14
        assert all(torch.equal(each.weight, stock.get_submodule(key).weight) for key, each in layers.items())


def test_a_head_that_gguf_would_hold_in_float_stays_in_float(prepare):
    assert not hasattr(prepare("gpt2", target=["gguf", "mlx"]).lm_head, "grid")
