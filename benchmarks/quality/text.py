"""The calibration text of all methods. Sampling differs from CPU to CPU, so it is recorded in `rows/`."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.quality.cases import TOKENS, Case
from hf_qat.data.openings import make_prompts
from hf_qat.data.pool import HELD_OUT_TOKENS
from hf_qat.data.sampler import Sampler
from hf_qat.evaluation.scoring import WINDOW_LENGTH
from hf_qat.integrations.transformers.load import load_float
from hf_qat.kernels.device import computing_in, fastest_dtype

_ROWS = Path(__file__).with_name("rows")


def shared_text(case: Case, scratch: Path) -> Path | None:
    """A file for `--train_file`. None for a case that no peer runs, which writes its own text."""
    if case.seed != Case.seed or case.tokens > TOKENS:
        return None
    file = scratch / "rows.jsonl"
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in recorded_rows(case).tolist()))
    return file


def recorded_rows(case: Case) -> np.ndarray:
    record = _ROWS / f"{case.model_name}.npy"
    if not record.exists():
        _ROWS.mkdir(exist_ok=True)
        np.save(record, _written_rows(case).numpy().astype(np.uint16))
    return np.load(record)


def _written_rows(case: Case) -> torch.Tensor:
    model, rows = load_float(case.model), (TOKENS + HELD_OUT_TOKENS) // WINDOW_LENGTH
    prompts = make_prompts(AutoTokenizer.from_pretrained(case.model), rows, WINDOW_LENGTH, case.seed)
    with computing_in(fastest_dtype(model.device), model.device):
        sampler = Sampler(model, prompts, case.seed)
        batches = torch.arange(rows).tensor_split(-(-rows // sampler.sequences_at_once()))
        return torch.cat([sampler(indices, case.model_name)[0] for indices in batches])
