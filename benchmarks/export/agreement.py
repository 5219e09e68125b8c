"""Compares llama.cpp, on a saved model's GGUF export, with transformers: token ids, perplexity and a chat."""

import argparse
import math
import re
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.export import llama_cpp as llama
from hf_qat.integrations.transformers.load import load_float
from hf_qat.recipe import as_command
from hf_qat.targets.table import export

LENGTH = 512
QUESTION = "What is the capital of France?"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export.agreement", description=__doc__)
    parser.add_argument("model", help="a model that hf_qat saved")
    parser.add_argument("--text", type=Path, required=True, help="a text file to score on")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {LENGTH} tokens, from its start")
    parser.add_argument("--integer_kernels", action="store_true", help="keep a BLAS build from using BLAS")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        export(arguments.model, "gguf", file)
        mixed = llama.MIXED_TEXT.join(["", *tokenizer.all_special_tokens, ""])
        ids = tokenizer.encode(mixed)
        print(f"Same {len(ids)} token ids on mixed text: {llama.token_ids(file, mixed) == ids}")

        flags = ["-c", LENGTH, "-b", LENGTH, "--chunks", arguments.chunks, *llama.threads()]
        flags += llama.INTEGER_KERNELS if arguments.integer_kernels else []
        log = llama.run("perplexity", "-m", file, "-f", arguments.text, *flags)
        theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])
        if tokenizer.chat_template:
            print(f"{QUESTION} {llama.answer(file, QUESTION, 32)}")

    start = arguments.text.read_text(encoding="utf-8")[: 16 * LENGTH * arguments.chunks]
    ids = tokenizer(start, return_tensors="pt", verbose=False).input_ids[0, : LENGTH * arguments.chunks]
    rows = ids.view(-1, LENGTH)
    if tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:  # llama.cpp opens every chunk with it
        rows[:, 0] = tokenizer.bos_token_id
    model = load_float(arguments.model)
    losses = [
        -llama.own_predictions(model, row).gather(-1, row[:, LENGTH // 2 + 1 :, None]).mean()
        for row in rows.split(1)
    ]
    ours = math.exp(sum(losses) / len(losses))
    print(f"Perplexity: llama.cpp {theirs:.3f}, transformers {ours:.3f} ({theirs / ours - 1:+.2%})")


if __name__ == "__main__":
    with as_command():
        main()
