"""One device, two devices and streaming give the same results, on the pretended accelerator."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin, calibrate, load_packed
from hf_qat.cli import main
from hf_qat.evaluation import generation
from hf_qat.kernels import compiling, feedback
from hf_qat.layers import grouped
from hf_qat.recipe.footprint import Streaming
from hf_qat.recipe.memory import MemoryPlan
from tests import pretend, processes, tiny

FIRST, SECOND = f"{pretend.NAME}:0", f"{pretend.NAME}:1"
ONE = {"": FIRST}
TWO = {
    **dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], FIRST),
    **dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], SECOND),
}


def on_the_accelerator(function, *arguments):
    [result] = processes.run(1, installed, function, *arguments)
    return result


def installed(function, *arguments):
    pretend.install()
    feedback.KERNELS[pretend.NAME] = feedback.KERNELS["cpu"]
    grouped.GROUPING_DEVICES.add(pretend.NAME)
    compiling.FUSING_DEVICES.add(pretend.NAME)
    return function(*arguments)


def load(folder, device_map, **settings):
    config = QATConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device_map)


@torch.no_grad()
def logits(model):
    return model.eval()(tiny.tokens().to(model.device)).logits.cpu()


def mix_devices():
    first, second = torch.ones(2, device=FIRST), torch.ones(2, device=SECOND)
    for other in second, torch.ones(2):
        with pytest.raises(RuntimeError, match="got tensors on"):
            first + other
    return (first + second.to(FIRST) + torch.tensor(1.0)).tolist()


def test_the_device_refuses_tensors_of_another():
    assert on_the_accelerator(mix_devices) == [3, 3]


def train_and_reload(folder, output, device_map, settings):
    model = load(folder, device_map, **settings)
    arguments = tiny.arguments(
        output, max_steps=1, use_cpu=False, dataloader_pin_memory=False, optim="adamw_torch"
    )
    plugin = QuantizerPlugin(calibration_tokens=64)
    QATTrainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[plugin]).train()
    assert {str(each.device) for each in model.parameters()} == set(device_map.values())
    model.save_pretrained(output)
    packed = load_packed(output, device_map=device_map, dtype=torch.float32)
    return logits(model), logits(packed), logits(load_packed(output, dtype=torch.float32))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {"activations": "int8-static", "embedding_bits": 8}), ("gpt_oss", {"train_mode": "lora"})],
)
@pytest.mark.slow("gpt_oss")
def test_two_devices_give_the_results_of_one(architecture, settings, source, tmp_path):
    folder = source(architecture, tie_word_embeddings=False)
    one, two = (on_the_accelerator(train_and_reload, folder, tmp_path, each, settings) for each in (ONE, TWO))
    tiny.assert_same(two, one)
    torch.testing.assert_close(two[0], two[2], atol=0.05 if "activations" in settings else 1e-4, rtol=0)


def calibrate_whole_and_streamed(folder):
    whole, streamed = (load(folder, home, train_mode="lora", embedding_bits=4) for home in (ONE, None))
    for model in whole, streamed:
        calibrate(model, tiny.batches(1), device=FIRST)
    assert streamed.device.type == "cpu"
    return logits(whole), logits(streamed.to(FIRST))


def test_a_streamed_model_is_calibrated_as_a_whole_one_is(source):
    tiny.assert_same(*on_the_accelerator(calibrate_whole_and_streamed, source()))


def run_recipe(folder, output, streaming):
    MemoryPlan.streaming = lambda *_: streaming
    generation._NEW_TOKENS = 2  # each operation is slow here
    flags = "--train_mode=scales", "--train_tokens=64", "--max_length=16", "--optim=adamw_torch"
    main(["train", "--model_name_or_path", folder, "--output_dir", str(output), *flags])
    return (output / "model.safetensors").read_bytes()


def test_the_recipe_saves_the_same_weights_when_it_streams(source, tmp_path):
    ways = Streaming(), Streaming(True, True, True, rounds=2)
    whole, streamed = (
        on_the_accelerator(run_recipe, source(), tmp_path / str(each.rounds), each) for each in ways
    )
    assert whole == streamed
