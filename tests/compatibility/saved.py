"""Writes the fixtures of the present format version: `python -m tests.compatibility.saved`.

Those of a released version are never written again. They stand for what users have on their disks.
"""

import os
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file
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
}


def train(case, checkpoint=None):
    """In the working directory."""
    architecture, settings = CASES[case]
    narrow = {"intermediate_size": 32} if architecture == "llama" else {"n_inner": 32}
    tiny.build(architecture, **_SMALL, **narrow).save_pretrained("float")
    model = AutoModelForCausalLM.from_pretrained("float", quantization_config=QATConfig(**settings))
    arguments = tiny.arguments("run", max_steps=2, save_strategy="steps", save_steps=1)
    Trainer(model, arguments, train_dataset=tiny.dataset(), callbacks=[QuantizerPlugin()]).train(checkpoint)
    return model


def main():
    for case in CASES:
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
