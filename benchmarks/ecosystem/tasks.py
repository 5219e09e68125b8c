"""How closely a real classifier or sequence-to-sequence model follows its float self at INT4.

python -m benchmarks.ecosystem.tasks classifier|seq2seq TRAIN.txt HELD_OUT.txt
"""

import argparse
import json
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainingArguments,
)

from benchmarks.machine import describe_cpu
from hf_qat import QATConfig, QATTrainer, load_packed
from hf_qat.kernels.device import fastest_dtype
from hf_qat.training.rates import distillation_rate

_MODELS = {
    "classifier": (
        AutoModelForSequenceClassification,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "seq2seq": (AutoModelForSeq2SeqLM, "google/flan-t5-small"),
}
_PROMPTS = ("Translate to German: ", "Summarize: ", "Paraphrase: ", "Write a question about this: ")
_BATCH_ROWS = 32
_ANSWER_TOKENS = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=_MODELS)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--train_sentences", type=int, default=1024)
    parser.add_argument("--held_out_sentences", type=int, default=1024)
    options = parser.parse_args()
    auto, name = _MODELS[options.task]
    original, tokenizer = auto.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    train = _batches(original, tokenizer, _sentences(options.train, options.train_sentences))
    held_out = _batches(original, tokenizer, _sentences(options.held_out, options.held_out_sentences))
    expected = _predictions(original, held_out)

    def report(stage: str, model: Any, **more: Any) -> None:
        actual = _predictions(model, held_out)
        kl = float((expected.exp() * (expected - actual)).sum(-1).mean())
        agreement = float((expected.argmax(-1) == actual.argmax(-1)).float().mean())
        figures = {"kl": round(kl, 5), "agreement": round(agreement, 4), "predictions": len(actual)}
        print(json.dumps({"model": name, "stage": stage, **figures, **more}), flush=True)

    model = auto.from_pretrained(name, quantization_config=QATConfig())
    report("round-to-nearest", model)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        _distil(model, original, train, folder)
        seconds = round(time.perf_counter() - start)
        report("hf_qat", load_packed(folder, dtype=torch.float32), seconds=seconds, machine=describe_cpu())


def _distil(model: Any, teacher: Any, batches: list[dict[str, Tensor]], folder: str) -> None:
    """Calibrates the model, then distils it for one pass over the same batches."""
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        learning_rate=distillation_rate(model),
        bf16=fastest_dtype(torch.device("cpu")) == torch.bfloat16,
        use_cpu=True,
        save_strategy="no",
        remove_unused_columns=False,
    )
    QATTrainer(
        model, arguments, teacher=teacher, train_dataset=batches, data_collator=lambda one: one[0]
    ).train()
    model.save_pretrained(folder)


def _sentences(file: Path, count: int) -> list[str]:
    """A fixed sample of the sentences with 6 to 40 words."""
    text = re.sub(r" @(.)@ ", r"\1", file.read_text(encoding="utf-8"))  # WikiText's way to write 1,000
    pieces = dict.fromkeys(piece.strip() for piece in re.split(r"(?<=[.!?]) (?=[A-Z])|\n", text))
    usable = [each for each in pieces if 6 <= len(each.split()) <= 40 and not each.startswith("=")]
    return random.Random(0).sample(usable, min(count, len(usable)))


def _batches(model: Any, tokenizer: Any, sentences: list[str]) -> list[dict[str, Tensor]]:
    """A model that generates is given tasks, and is scored along its own float answers."""
    if model.can_generate():
        sentences = [_PROMPTS[index % len(_PROMPTS)] + each for index, each in enumerate(sentences)]
    sentences, batches = sorted(sentences, key=len), []
    for start in range(0, len(sentences), _BATCH_ROWS):
        batch = dict(tokenizer(sentences[start : start + _BATCH_ROWS], padding=True, return_tensors="pt"))
        if model.can_generate():
            answers = model.generate(**batch, max_new_tokens=_ANSWER_TOKENS)[:, 1:]
            batch["labels"] = answers.masked_fill(answers == tokenizer.pad_token_id, -100)
        batches.append(batch)
    return batches


@torch.no_grad()
def _predictions(model: Any, batches: list[dict[str, Tensor]]) -> Tensor:
    parts = []
    for batch in batches:
        logits = type(model).forward(model.eval(), **batch).logits
        parts.append(logits[batch["labels"] != -100] if "labels" in batch else logits)
    return torch.cat(parts).log_softmax(-1)


if __name__ == "__main__":
    main()
