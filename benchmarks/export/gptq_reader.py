"""Loads a saved model's GPTQ export with another project's reader, and compares the logits with ours."""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoRoundConfig, AutoTokenizer

from benchmarks.export.llama_cpp import MIXED_TEXT, kl
from hf_qat.integrations.transformers.load import load_float
from hf_qat.recipe import as_command
from hf_qat.targets.table import export


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export.gptq_reader", description=__doc__)
    parser.add_argument("model", help="a model that hf_qat saved")
    parser.add_argument(
        "--reader",
        choices=("gptqmodel", "auto-round"),
        default="gptqmodel",
        help="a package that transformers loads GPTQ with; gptqmodel needs optimum too",
    )
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(arguments.model)(MIXED_TEXT, return_tensors="pt").input_ids[:, :64]
    ours = load_float(arguments.model)(ids).logits
    options = (
        {} if arguments.reader == "gptqmodel" else {"quantization_config": AutoRoundConfig(backend="torch")}
    )
    with tempfile.TemporaryDirectory() as folder:
        export(arguments.model, "gptq", folder)
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=torch.float32, **options)
        theirs = model(ids).logits.float()
    print(
        f"{arguments.reader} in {model.dtype}: logits of up to {ours.abs().max():.1f} differ by at most "
        f"{(theirs - ours).abs().max():.2g}; KL {kl(ours.log_softmax(-1), theirs):.2g}"
    )


if __name__ == "__main__":
    with as_command():
        main()
