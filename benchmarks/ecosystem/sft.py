"""SFTTrainer with QAT, against the same fine-tune in float followed by llm-compressor's GPTQ.

python -m benchmarks.ecosystem.sft TRAIN HELD_OUT

The files are JSON lines that SFTTrainer takes ("messages" or "text"), or plain text with a document a line.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from benchmarks.quality.cases import INSTRUCT, Case
from benchmarks.quality.runs import run_peer
from hf_qat import QATConfig, QuantizerPlugin, load_packed
from hf_qat.kernels.device import fastest_dtype

_SHORTEST_DOCUMENT = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--model", default=INSTRUCT)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3])
    parser.add_argument("--train_rows", type=int, default=512)
    parser.add_argument("--held_out_rows", type=int, default=128)
    parser.add_argument("--max_length", type=int, default=256)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--calibration_tokens", type=int, default=32_768)
    options = parser.parse_args()
    data = {
        "train_dataset": _rows(options.train, options.train_rows),
        "eval_dataset": _rows(options.held_out, options.held_out_rows),
    }
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        trainer = _fine_tune(model, data, options, scratch / "float", [])
        held_out = trainer.eval_dataset
        _report("float", 32, model, held_out)
        tokens = torch.cat([torch.tensor(row["input_ids"]) for row in trainer.train_dataset])
        rows = min(len(tokens), options.calibration_tokens) // options.max_length
        torch.save(tokens[: rows * options.max_length].view(rows, -1).clone(), scratch / "rows.pt")
        del trainer
        for bits in options.bits:
            case = Case("GPTQ", str(scratch / "float"), bits)
            config = QATConfig(bits=bits, group_size=case.group_size)
            model = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=config)
            _fine_tune(model, data, options, scratch / "qat", [QuantizerPlugin(options.calibration_tokens)])
            _report("QAT", bits, load_packed(scratch / "qat", dtype=torch.float32), held_out)
            _report("float, then GPTQ", bits, run_peer(case, scratch).model, held_out)


def _rows(file: Path, count: int) -> Dataset:
    lines = [line.strip() for line in file.read_text(encoding="utf-8").splitlines() if line.strip()]
    if file.suffix == ".txt":
        rows = [{"text": line} for line in lines if len(line) >= _SHORTEST_DOCUMENT]
    else:
        rows = [json.loads(line) for line in lines]
    return Dataset.from_list(random.Random(0).sample(rows, min(count, len(rows))))


def _fine_tune(model: Any, data: dict[str, Dataset], options: Any, folder: Path, callbacks: list[Any]) -> Any:
    arguments = SFTConfig(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=options.learning_rate,
        max_length=options.max_length,
        bf16=torch.cuda.is_available() or fastest_dtype(torch.device("cpu")) == torch.bfloat16,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
    )
    trainer = SFTTrainer(model, arguments, callbacks=callbacks, **data)
    trainer.train()
    trainer.save_model()
    return trainer


@torch.no_grad()
def _report(method: str, bits: int, model: Any, held_out: Dataset) -> None:
    """The loss of each token that SFTTrainer would train on, in fp32."""
    total = count = 0.0
    for row in held_out:
        tokens = torch.tensor([row["input_ids"]], device=model.device)
        labels = torch.tensor([row.get("labels", row["input_ids"])], device=model.device)
        scored = int((labels[:, 1:] != -100).sum())
        if scored:  # the class's forward pass has none of Trainer's autocast
            total += scored * float(type(model).forward(model.eval(), input_ids=tokens, labels=labels).loss)
            count += scored
    print(json.dumps({"method": method, "bits": bits, "held_out_loss": round(total / count, 4)}), flush=True)


if __name__ == "__main__":
    main()
