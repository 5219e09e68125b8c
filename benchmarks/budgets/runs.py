"""Runs one case. It needs a process of its own, so that the peak is its own."""

import os
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.measuring import peak_bytes
from hf_qat.recipe import Job, parse_settings

STAGES = "calibrated", "final"
"""The folders that a run leaves its models in."""


def run_recipe(flags: list[str], scratch: Path) -> dict[str, Any]:
    """The recipe with its defaults, which also saves the calibrated model."""
    os.environ["HF_QAT_CACHE"] = str(scratch / "cache")
    with Job(parse_settings([*flags, "--use_cpu", f"--output_dir={scratch / STAGES[1]}"])) as job:
        training, held_out = job.prepare_data()
        model = job.load_model()
        job.calibrate(model, training)
        model.save_pretrained(scratch / STAGES[0])
        job.train(model, training, held_out)
        job.finish()
    cached = sum(file.stat().st_size for file in (scratch / "cache").rglob("*") if file.is_file())
    return {"peak": peak_bytes(torch.device("cpu")), "cached": cached}
