"""What loading makes of its source: its dtype, its NaNs, and a quantization that it has already."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer
from trl import SFTConfig, SFTTrainer

from hf_qat import QATConfig, QuantizerPlugin, load_packed
from hf_qat.errors import QATError
from hf_qat.integrations.transformers.config import TRAIN_MODES
from tests import tiny


def test_trl_saves_in_the_dtype_of_the_source(source, prepare, tmp_path):
    arguments = SFTConfig(
        str(tmp_path), use_cpu=True, bf16=False, model_init_kwargs={"quantization_config": QATConfig()}
    )
    rows = Dataset.from_dict({"text": tiny.sentences(4)})
    trainer = SFTTrainer(
        source("llama", torch.bfloat16), arguments, train_dataset=rows, callbacks=[QuantizerPlugin()]
    )
    trainer.save_model(tmp_path / "trl")
    prepare("llama", torch.bfloat16).save_pretrained(tmp_path / "plain")
    tiny.assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("trl", "plain")))


@pytest.mark.parametrize("mode", TRAIN_MODES)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.layers.1.block_sparse_moe.experts.2.w3.weight", torch.nan),
        ("model.layers.0.self_attn.q_proj.weight", torch.inf),
        ("model.norm.weight", torch.nan),
    ],
)
def test_a_nan_in_the_source_is_named(key, value, mode, source, tmp_path):
    folder = shutil.copytree(source("mixtral"), tmp_path / "float")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors[key].view(-1)[37] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(QATError, match=f"^{key} of .* holds NaN or infinity"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig(train_mode=mode))


@pytest.mark.parametrize(
    ("architecture", "name"), [("llama", "out"), ("gpt2", "out"), ("llama", "checkpoint-1")]
)
def test_a_config_for_a_saved_model_is_refused_with_the_route_that_works(
    architecture, name, prepare, tmp_path
):
    prepare(architecture, bits=8).save_pretrained(tmp_path / name)
    with pytest.raises(QATError, match=r"config=config.*config\.quantization_config = QATConfig"):
        AutoModelForCausalLM.from_pretrained(tmp_path / name, quantization_config=QATConfig())
    config = AutoConfig.from_pretrained(tmp_path / name)
    config.quantization_config = QATConfig(bits=4)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / name, config=config)
    assert {scheme.grid.bits for scheme in model.hf_quantizer.manifest.schemes.values()} == {4}


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_checkpoint_takes_its_own_config(prepare, tmp_path):
    model = prepare(bits=3)
    model.save_pretrained(tmp_path / "checkpoint-1")
    again = AutoModelForCausalLM.from_pretrained(
        tmp_path / "checkpoint-1", quantization_config=QATConfig(bits=3)
    )
    tiny.assert_same(again.state_dict(), model.state_dict())


def test_another_tools_model_is_refused(source, tmp_path):
    folder = shutil.copytree(source(), tmp_path / "theirs")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(QATError, match=r"another tool \(gptq\)"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig())


_WITHOUT_OUR_PACKAGE = """
import sys, transformers
for folder in sys.argv[1:]:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError:
        print(folder)
assert "hf_qat" not in sys.modules
"""


@pytest.mark.slow
def test_a_checkpoint_does_not_load_without_our_package(prepare, tmp_path):
    arguments = tiny.arguments(tmp_path, max_steps=1, save_strategy="steps", save_steps=1)
    Trainer(prepare(), arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin(0)]).train()
    prepare("gpt2", train_mode="lora").save_pretrained(tmp_path / "checkpoint-2")
    for index, architecture in enumerate(["mixtral", "gpt_oss"], 3):  # with only the experts quantized
        prepare(architecture, modules_to_not_convert=["self_attn"]).save_pretrained(
            tmp_path / f"checkpoint-{index}"
        )
    prepare("gpt_oss", modules_to_not_convert=["self_attn"]).save_pretrained(tmp_path / "packed")
    assert (
        tiny.kl(
            load_packed(tmp_path / "packed"), AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
        )
        < 1e-6
    )
    folders = sorted(map(str, tmp_path.glob("[cp]*")))
    run = subprocess.run(
        [sys.executable, "-c", _WITHOUT_OUR_PACKAGE, *folders], check=True, capture_output=True, text=True
    )
    assert run.stdout.split() == folders


def test_a_config_that_reshapes_a_quantized_layer_is_refused(prepare, tmp_path):
    prepare(embedding_bits=8).save_pretrained(tmp_path)
    with pytest.raises(QATError, match=r"changes the shape of the quantized model\.embed_tokens"):
        AutoModelForCausalLM.from_pretrained(tmp_path, vocab_size=300, ignore_mismatched_sizes=True)


def test_a_float_model_with_our_config_is_refused_with_the_way_out(prepare, tmp_path):
    AutoModelForCausalLM.from_config(prepare().config).save_pretrained(tmp_path)
    with pytest.raises(QATError, match="delete quantization_config"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_mixture_can_be_pickled(prepare):
    model = prepare("mixtral")
    tiny.assert_same(tiny.logits(pickle.loads(pickle.dumps(model))), tiny.logits(model))
