"""A model of Cerebras-GPT-1.3B's shape. With random weights it takes the same time and memory."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from benchmarks.quality.cases import GPT2
from benchmarks.shapes import CEREBRAS_1_3B
from benchmarks.speed.measuring import in_fresh_process
from hf_qat import QATConfig
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.serialization.cache import cache_root


def float_folder() -> str:
    return _made(_write_float, "float")


def packed_folder() -> str:
    return _made(_write_packed, "int4")


def random_rows(folder: str) -> Path:
    """Writes random token sequences for `--train_file`."""
    rows = torch.randint(1000, 40_000, (16, 512), generator=torch.Generator().manual_seed(0))
    file = Path(folder, "rows.jsonl")
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    return file


def _made(write: Callable[[Path], None], name: str) -> str:
    folder = cache_root() / "benchmarks" / f"1.3B-{name}"
    if not (folder / "tokenizer.json").exists():
        in_fresh_process(write, folder)
    return str(folder)


def _write_float(folder: Path) -> None:
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(**CEREBRAS_1_3B)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)


def _write_packed(folder: Path) -> None:
    load_trainable(float_folder(), QATConfig(embedding_bits=4, train_mode="scales")).save_pretrained(folder)
