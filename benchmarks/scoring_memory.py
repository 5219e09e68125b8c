"""Runs `hf-qat eval` on a 40 MB and a 400 MB file: `python -m benchmarks.scoring_memory [--stride N]`."""

import argparse
import io
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.data_scaling import paragraphs
from benchmarks.machine import describe_cpu
from benchmarks.quality.cases import SMOL
from hf_qat.commands import eval as evaluate
from hf_qat.log import silenced

FORMATS = {
    "text.txt": lambda text: f"{text}\n\n",
    "texts.jsonl": lambda text: json.dumps({"text": text}) + "\n",
    "chats.jsonl": lambda text: json.dumps({"prompt": text[:-100], "completion": text[-100:]}) + "\n",
}


def save_model(folder: Path) -> None:
    """Saves a tiny model, so that the text's share of the memory shows."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def score(words: list[str]) -> tuple[float, float, str]:
    """CPU seconds, peak megabytes and what was scored, in a process that has done nothing else."""
    start = time.process_time()
    with silenced(), redirect_stdout(io.StringIO()) as printed:
        evaluate.main([*words, "--json"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time() - start, peak / 1e6, json.loads(printed.getvalue())["measure"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `hf-qat eval`.")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--megabytes", nargs="+", type=float, default=[40, 400])
    arguments, flags = parser.parse_known_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts = paragraphs()
    print(describe_cpu(), end="\n\n")
    print("| File | MB | CPU seconds | Peak MB | Scored |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(model := Path(folder, "model"))
        for name in arguments.formats:
            for megabytes in arguments.megabytes:
                with (path := Path(folder, name)).open("w", encoding="utf-8") as file:
                    size = number = 0
                    while size < megabytes * 1e6:
                        size += file.write(FORMATS[name](texts[number % len(texts)]))
                        number += 1
                words = [str(model), "--reference", str(model), "--text", str(path), *flags]
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    seconds, peak, measure = pool.apply(score, (words,))
                print(f"| {name} | {megabytes:g} | {seconds:.0f} | {peak:.0f} | {measure} |", flush=True)
                path.unlink()


if __name__ == "__main__":
    main()
