"""The 1.3B shape under `--target gguf --max_size 650MB`: the file's size, and how llama.cpp runs it.

The recipe's calibration and training are left out. They change no tensor's type or size.
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.export import llama_cpp as llama
from benchmarks.formats.runs import GGUF_NAME
from benchmarks.speed.large import float_folder, random_rows
from hf_qat import load_packed
from hf_qat.recipe import Job, as_command, parse_settings

_FLAGS = ["--target=gguf", "--max_size=650MB", "--train_mode=scales", "--train_tokens=1024"]


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        output, text = Path(scratch, "out"), Path(scratch, "text.txt")
        inputs = [f"--model_name_or_path={float_folder()}", f"--train_file={random_rows(scratch)}"]
        with Job(parse_settings([*inputs, f"--output_dir={output}", *_FLAGS])) as job:
            job.prepare_data()
            job.load_model()
            job.finish()
        print(f"{GGUF_NAME} has {(output / GGUF_NAME).stat().st_size:,} bytes.")
        text.write_bytes(2 * llama.MIXED_TEXT.encode())
        ids, theirs = llama.predictions(output / GGUF_NAME, text, length=64, chunks=2)
        ours = llama.own_predictions(load_packed(output, dtype=torch.float32), ids)
        print(f"The KL from the saved model to llama.cpp is {llama.kl(ours, theirs):.5f}.")


if __name__ == "__main__":
    with as_command():
        main()
