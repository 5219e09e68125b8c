"""Writes the fixtures of a format version: `python tests/compatibility/saved.py version-N CASE ...`.

Put a checkout of the release on `PYTHONPATH` to write with its code; version 1 is commit d79f717. Fixtures
stand for what users have on their disks, so they are never written again. The tests repeat the same runs.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer

import hf_qat.cli
from hf_qat import QATConfig, QuantizerPlugin
from tests import processes, tiny

FOLDER = Path(__file__).absolute().parent
_SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALLEST = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_UNREAD = shutil.ignore_patterns("training_args.bin", "README.md", "generation_config.json", "tokenizer*")
CASES = {
    "compressed-tensors": ("llama", {"overrides": {"down_proj": {"bits": 3}}}),
    "int-quantized": ("llama", {"bits": 8, "activations": "int8-static"}),
    "packed": ("gpt2", {"embedding_bits": 4, "symmetric": False, "train_mode": "lora", "lora_rank": 2}),
    "dynamic": ("llama", {"bits": 8, "activations": "int8", "train_mode": "scales"}),
    "mixtral": ("mixtral", {}),
    "gemma3": ("gemma3_vision", {"train_mode": "scales"}),
    "iq4_nl": ("llama", {"grid": "iq4_nl", "train_mode": "scales"}),
    "q4_k": ("gpt2-wide", {"overrides": {"mlp.c_proj": {"grid": "q4_k"}}, "train_mode": "scales"}),
    "nvfp4": ("llama", {"grid": "nvfp4", "train_mode": "lora", "lora_rank": 2}),
}
"""The architecture and the `QATConfig` of each run with a stock `Trainer`."""
SHARDED_CASES = {
    "fsdp": "--fsdp true --per_device_train_batch_size 8",
    "pipeline": "--pipeline_stages 2 --per_device_train_batch_size 8 --gradient_accumulation_steps 2 "
    "--train_mode lora --lora_rank 2 --embedding_bits 4 --scale_learning_rate 3e-2",
}
"""The flags of each recipe run on two processes. Every step takes all 16 rows, so their order is free."""
CARRIED = {"mtp.fc.weight": torch.arange(8.0).view(2, 4)}
"""A tensor of Mixtral's source that no module reads. Version 2 carries it into the saved model."""


def build_source(architecture):
    if architecture == "gemma3_vision":
        fields = tiny.MULTIMODAL[architecture][1]
        text = {**fields["text_config"], **_SMALL, "intermediate_size": 32}
        tower = {**fields["vision_config"], "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
        model = tiny.build(architecture, text_config=text, vision_config=tower)
    elif architecture == "gpt2-wide":  # a super-block of a K-quant has 256 inputs
        model = tiny.build("gpt2", **_SMALL, n_inner=256)
    else:
        narrow = {"n_inner": 32} if architecture == "gpt2" else {"intermediate_size": 32}
        few = {"num_local_experts": 2, "tie_word_embeddings": True} if architecture == "mixtral" else {}
        model = tiny.build(architecture, **_SMALL, **narrow, **few)
    model.save_pretrained("float")
    if architecture == "mixtral":
        tensors = {key: each.clone() for key, each in load_file("float/model.safetensors").items()}
        save_file(tensors | CARRIED, "float/model.safetensors", {"format": "pt"})


def build_smallest_source():
    tiny.build("llama", **_SMALLEST, initializer_range=0.3).save_pretrained("float")
    tiny.tokenizer().save_pretrained("float")


def train(case, checkpoint=None):
    """Runs one of `CASES` in the working directory, and returns the model."""
    architecture, settings = CASES[case]
    build_source(architecture)
    model = AutoModelForCausalLM.from_pretrained("float", quantization_config=QATConfig(**settings))
    arguments = tiny.arguments("run", max_steps=2, save_strategy="steps", save_steps=1)
    Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin()]).train(checkpoint)
    return model


def peft_base():
    build_smallest_source()
    return AutoModelForCausalLM.from_pretrained("float", quantization_config=QATConfig(group_size=16))


def train_peft(checkpoint=None):
    """Trains a PEFT LoRA adapter in the working directory, and returns the trainer."""
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(peft_base(), adapter)
    every_step = {"save_strategy": "steps", "save_steps": 1, "logging_steps": 1}
    arguments = tiny.arguments("run", max_steps=3, learning_rate=3e-2, **every_step)
    trainer = Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin()])
    trainer.train(checkpoint)
    return trainer


def train_sharded(cases, fixtures=None):
    """Runs each of `cases` into a folder of its name, from its checkpoint under `fixtures` if given."""
    build_smallest_source()
    shared = (
        "train --model_name_or_path float --use_cpu --bf16 false --bits 2 --group_size 16 --max_length 16 "
        "--train_tokens 256 --max_steps 5 --save_steps 2 --logging_steps 1"
    )
    commands = [
        [
            *f"{shared} --output_dir {case} {SHARDED_CASES[case]}".split(),
            *([f"--resume_from_checkpoint={fixtures / case / 'checkpoint-2'}"] if fixtures else []),
        ]
        for case in cases
    ]
    processes.run(2, _run_commands, commands, Path.cwd(), bool(fixtures))


def _run_commands(commands, folder, is_resumed):
    """The recipe keeps its best model. For that to be the resumed one, calibration skips the blocks."""
    idle = patch("hf_qat.recipe.job.calibrate", partial(hf_qat.calibrate, steps=[]))
    with chdir(folder), idle if is_resumed else nullcontext():
        for words in commands:
            hf_qat.cli.main(words)


def losses(log_history):
    return [entry["loss"] for entry in log_history if "loss" in entry]


def write_trainer_case(case, target):
    model = train(case)
    model.save_pretrained("model")
    _copy_run(target, model, AutoModelForCausalLM.from_pretrained("run/checkpoint-1"))


def write_peft_case(target):
    trainer = train_peft()
    trainer.save_model("model")
    _copy_run(target, trainer.model, peft.PeftModel.from_pretrained(peft_base(), "run/checkpoint-1"))
    (target / "losses.json").write_text(json.dumps(losses(trainer.state.log_history)))


def write_sharded_case(case, target):
    train_sharded([case])
    record = json.loads(Path(case, "run.json").read_text())
    assert record["kept"] == "trained", "The result would not depend on the checkpoint."
    shutil.copytree(f"{case}/checkpoint-2", target / "checkpoint-2")
    (target / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path(case, name), target / "model")
    (target / "losses.json").write_text(json.dumps(losses(record["log_history"])))


def _copy_run(target, model, at_checkpoint):
    shutil.copytree("model", target / "model", ignore=_UNREAD)
    shutil.copytree("run/checkpoint-1", target / "checkpoint-1", ignore=_UNREAD)
    models = {"model": model, "checkpoint-1": at_checkpoint}
    logits = {name: tiny.logits(each, tiny.tokens(1, 8)) for name, each in models.items()}
    save_file(logits, target / "logits.safetensors")


def main(version, *cases):
    for case in cases:
        target = FOLDER / version / case
        target.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            if case == "peft":
                write_peft_case(target)
            elif case in SHARDED_CASES:
                write_sharded_case(case, target)
            else:
                write_trainer_case(case, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
