import re

import pytest
import torch
from gguf import GGUFReader
from transformers.quantizers import AutoHfQuantizer

from hf_qat import QATConfig
from hf_qat.calibration.batches import collect
from hf_qat.calibration.gguf_mix import GGUFMix
from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.language_model import open_skeleton
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.serialization.folder import read_manifest
from hf_qat.serialization.source import Source
from tests import tiny


def mix_for(folder, max_size=None, **settings):
    source = Source.open(folder)
    return GGUFMix(max_size, source, open_skeleton(source), QATConfig(grid="gguf", **settings))


def least_size(folder):
    with pytest.raises(QATError, match="--max_size 1kB cannot be reached: use at least") as refusal:
        mix_for(folder, "1kB")
    return re.search(r"[\d.]+MB", str(refusal.value))[0]


@pytest.mark.parametrize(
    ("settings", "grid"),
    [
        ({"target": "gguf"}, "gguf"),
        ({"target": "gguf", "bits": 4, "embedding_bits": 4}, "gguf"),
        ({"target": "gguf", "grid": "int"}, "int"),
        ({"target": "gguf", "bits": 8}, "int"),
        ({"target": "gguf", "group_size": 64}, "int"),
        ({"target": ["gguf", "gptq"]}, "int"),
    ],
    ids=str,
)
def test_the_target_alone_asks_for_the_mix_and_a_saved_config_keeps_its_grid(settings, grid):
    config = QATConfig(**settings)
    assert config.grid == QATConfig.from_dict(config.to_dict()).grid == grid
    assert config.asked().keys() == settings.keys()


def test_bits_contradict_the_mix():
    with pytest.raises(QATError, match=r"bits=3 contradicts grid='gguf'.* --max_size, or use grid='int'"):
        QATConfig(grid="gguf", bits=3)


def test_a_checkpoint_on_the_int_grid_opens_under_the_target_alone():
    stored = QATConfig(target="gguf", grid="int").to_dict()
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        assert AutoHfQuantizer.merge_quantization_configs(stored, QATConfig(target="gguf")).grid == "int"
    with pytest.raises(QATError, match="cannot replace"):
        AutoHfQuantizer.merge_quantization_configs(stored, QATConfig(target="gguf", grid="gguf"))


def test_the_recipe_fills_the_limit_and_a_later_run_keeps_the_types(source, tmp_path):
    def train(model, name, *flags):
        places = ["--model_name_or_path", str(model), "--output_dir", str(tmp_path / name)]
        main(["train", *places, "--max_length=32", "--train_tokens=64", *flags])
        file = tmp_path / name / "model.gguf"
        types = {each.name: each.tensor_type.name for each in GGUFReader(file).tensors}
        return file.stat().st_size, {name: kind for name, kind in types.items() if kind != "F32"}

    folder = source("mixtral", intermediate_size=256, num_hidden_layers=1)
    limit = int(float(least_size(folder).removesuffix("MB")) * 1e6) + 30_000
    pinned = '--overrides={"k_proj": {"grid": "q4_0"}}'
    size, types = train(folder, "first", "--grid=gguf", f"--max_size={limit}", pinned)
    assert limit - 10_000 < size <= limit
    assert types["blk.0.attn_k.weight"] == "Q4_0" and len(set(types.values())) > 2
    assert train(tmp_path / "first", "second")[1] == types
    assert read_manifest(tmp_path / "second").schemes == read_manifest(tmp_path / "first").schemes


def test_a_head_with_outliers_takes_small_blocks(tmp_path):
    original = tiny.build("gpt2", hidden_size=256, num_hidden_layers=1)
    with torch.no_grad():
        original.transformer.ln_f.bias[5], original.lm_head.weight[:, 5] = 200, 0
    original.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    mix = mix_for(tmp_path)
    model = load_trainable(str(tmp_path), QATConfig(grid="gguf")).eval()
    mix.tensors = [each for each in mix.tensors if each.pattern == "transformer.wte"]
    (head,) = mix.candidates(model, collect(model, tiny.batches(2), 1000))
    kl = {each.schemes["transformer.wte"].grid.name: each.kl for each in head}
    assert kl["q8_0"] < kl["q5_0"] < kl["q6_k"] / 2


@pytest.mark.parametrize(("vocabulary", "is_slower"), [(264, False), (257, True)])
def test_a_head_that_cannot_be_interleaved_is_priced_by_its_slower_kernel(vocabulary, is_slower, source):
    [head] = [
        each
        for each in mix_for(source("gpt2", hidden_size=256, vocab_size=vocabulary)).tensors
        if each.is_head
    ]
    replies = {scheme.grid.name: head.times(scheme)[1] for scheme in head.sizes}
    assert (replies["iq4_nl"] > replies["q6_k"]) == is_slower
