"""Writes the fixtures of the present format version: `python -m tests.compatibility.saved CASE ...`.

Those of a released version are never written again. They stand for what users have on their disks.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer

from hf_qat import QATConfig, QuantizerPlugin
from hf_qat.formats.manifest import FORMAT_VERSION
from tests import tiny

FOLDER = Path(__file__).parent
_SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CASES = {
    "compressed-tensors": ("llama", {"overrides": {"down_proj": {"bits": 3}}}),
    "int-quantized": ("llama", {"bits": 8, "activations": "int8-static"}),
    "packed": ("gpt2", {"embedding_bits": 4, "symmetric": False, "train_mode": "lora", "lora_rank": 2}),
    "dynamic": ("llama", {"bits": 8, "activations": "int8", "train_mode": "scales"}),
    "mixtral": ("mixtral", {}),
    "gemma3": ("gemma3_vision", {"train_mode": "scales"}),
}
CARRIED = {"mtp.fc.weight": torch.arange(8.0).view(2, 4)}
"""Mixtral's source has it. Version 1 lost such tensors."""


def build_source(architecture):
    if architecture == "gemma3_vision":
        fields = tiny.MULTIMODAL[architecture][1]
        text = {**fields["text_config"], **_SMALL, "intermediate_size": 32}
        tower = {**fields["vision_config"], "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
        model = tiny.build(architecture, text_config=text, vision_config=tower)
    else:
        narrow = {"n_inner": 32} if architecture == "gpt2" else {"intermediate_size": 32}
        few = {"num_local_experts": 2, "tie_word_embeddings": True} if architecture == "mixtral" else {}
        model = tiny.build(architecture, **_SMALL, **narrow, **few)
    model.save_pretrained("float")
    if architecture == "mixtral":
        tensors = {key: each.clone() for key, each in load_file("float/model.safetensors").items()}
        save_file(tensors | CARRIED, "float/model.safetensors", {"format": "pt"})


def train(case, checkpoint=None):
    """In the working directory."""
    architecture, settings = CASES[case]
    build_source(architecture)
    model = AutoModelForCausalLM.from_pretrained("float", quantization_config=QATConfig(**settings))
    arguments = tiny.arguments("run", max_steps=2, save_strategy="steps", save_steps=1)
    Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin()]).train(checkpoint)
    return model


def main():
    for case in sys.argv[1:]:
        target = FOLDER / f"version-{FORMAT_VERSION}" / case
        target.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            model = train(case)
            model.save_pretrained("model")
            unread = shutil.ignore_patterns("training_args.bin", "README.md", "generation_config.json")
            shutil.copytree("model", target / "model", ignore=unread)
            shutil.copytree("run/checkpoint-1", target / "checkpoint-1", ignore=unread)
            earlier = AutoModelForCausalLM.from_pretrained("run/checkpoint-1")
            logits = {"model": model, "checkpoint-1": earlier}
            rows = tiny.tokens(1, 8)
            save_file(
                {name: tiny.logits(each, rows) for name, each in logits.items()},
                target / "logits.safetensors",
            )
            os.chdir(FOLDER)


if __name__ == "__main__":
    main()
