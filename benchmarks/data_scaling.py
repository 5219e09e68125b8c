"""Times the preparation of 10 MB and 100 MB of data: `python -m benchmarks.data_scaling [--all_tokens]`."""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.machine import describe_cpu
from benchmarks.quality.cases import SMOL
from hf_qat.log import silenced
from hf_qat.recipe.data import read_corpus
from hf_qat.recipe.settings import RecipeOptions

MODEL = f"{SMOL}-Instruct"
BUDGET, LENGTH = 16_384, 512


def chat(number: int, text: str) -> str:
    turns = [{"role": "user", "content": text[:500]}, {"role": "assistant", "content": text[500:]}]
    return json.dumps({"id": number, "messages": turns}) + "\n"


# A file's opening, its rows and its end.
FORMATS: dict[str, tuple[str, Callable[[int, str], str], str]] = {
    "txt": ("", lambda number, text: f"{number}. {text}\n\n", ""),
    "jsonl": ("", lambda number, text: json.dumps({"id": number, "text": text}) + "\n", ""),
    "json": ("[", lambda number, text: ", " * bool(number) + json.dumps({"id": number, "text": text}), "]"),
    "csv": ("id,text\n", lambda number, text: f'{number},"{text}"\n', ""),
    "chats": ("", chat, ""),
}


def paragraphs() -> list[str]:
    """Documents of about 2 kB, drawn from the tokenizer's words with Zipf's frequencies."""
    vocabulary = AutoTokenizer.from_pretrained(MODEL).get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    words = [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()]
    drawn = random.Random(0).choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=400_000)
    return [" ".join(drawn[start : start + 400]) + "." for start in range(0, len(drawn), 400)]


def write_corpus(path: Path, texts: list[str], megabytes: int) -> None:
    header, row, end = FORMATS[path.stem]
    with path.open("w", encoding="utf-8") as file:
        size, number = file.write(header), 0
        while size < megabytes * 10**6:
            size += file.write(row(number, texts[number % len(texts)]))
            number += 1
        file.write(end)


def prepare(path: Path, budget: int | None) -> tuple[float, float, int]:
    """CPU seconds, peak megabytes and tokens tokenized, in a process that has done nothing else."""
    os.environ.update(HF_QAT_CACHE=str(path.parent / "cache"), TOKENIZERS_PARALLELISM="false")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    options = RecipeOptions(
        train_file=[str(path)], model_name_or_path=MODEL, objective="distill" if budget else "finetune"
    )
    start = time.process_time()
    with silenced():
        prepared = read_corpus(options, tokenizer, LENGTH, budget, seed=0).prepared
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    assert prepared is not None
    return seconds, peak / 1e6, sum(size * count for size, count in prepared.lengths.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all_tokens", action="store_true", help="tokenize everything, as a fine-tune does")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--megabytes", nargs="+", type=int, default=[10, 100])
    arguments = parser.parse_args()
    texts, budget = paragraphs(), None if arguments.all_tokens else BUDGET
    print(describe_cpu(), end="\n\n")
    print("| Format | MB | CPU seconds | Peak MB | Tokens tokenized |\n|---|---|---|---|---|")
    for kind in arguments.formats:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(1) as pool:
                write_corpus(
                    path := Path(folder, f"{kind}.{kind.replace('chats', 'jsonl')}"), texts, megabytes
                )
                seconds, peak, tokens = pool.apply(prepare, (path, budget))
            print(f"| {kind} | {megabytes:,} | {seconds:.2f} | {peak:.0f} | {tokens:,} |", flush=True)


if __name__ == "__main__":
    main()
